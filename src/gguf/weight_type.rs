//! The supported tensor types and their storage layout in a GGUF file.

use candle_core::quantized::GgmlDType;

/// A GGML tensor type. The discriminant is its id in a GGUF header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2K = 10,
    Q3K = 11,
    Q4K = 12,
    Q5K = 13,
    Q6K = 14,
    Iq4Nl = 20,
    Iq4Xs = 23,
    Bf16 = 30,
    Mxfp4 = 39,
}

impl WeightType {
    pub const ALL: [Self; 16] = {
        use WeightType::*;
        [F32, F16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs, Bf16, Mxfp4]
    };

    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&weight_type| weight_type as u32 == id)
    }

    /// Returns (weights per block, bytes per block).
    pub const fn block_layout(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::Bf16 => (1, 2),
            Self::Mxfp4 => (32, 17),
            Self::Q4_0 | Self::Iq4Nl => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q2K => (256, 84),
            Self::Q3K => (256, 110),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
            Self::Iq4Xs => (256, 136),
        }
    }

    /// The size in bytes of `weight_count` weights, which must be a multiple of the block size.
    pub const fn compute_stored_bytes(self, weight_count: usize) -> usize {
        let (block_size, block_bytes) = self.block_layout();
        weight_count / block_size * block_bytes
    }

    pub const fn is_quantized(self) -> bool {
        self.block_layout().0 > 1
    }

    /// The byte offsets of the f16 scales within a quantized block. MXFP4 has an exponent in byte 0 instead.
    pub(crate) fn scale_offsets(self) -> &'static [usize] {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 | Self::Mxfp4 => &[],
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::Iq4Nl | Self::Iq4Xs => &[0],
            Self::Q4_1 | Self::Q5_1 | Self::Q4K | Self::Q5K => &[0, 2],
            Self::Q2K => &[80, 82],
            Self::Q3K => &[108],
            Self::Q6K => &[208],
        }
    }

    /// Returns the equivalent candle type, or `None` if candle does not implement this type.
    pub fn to_candle_dtype(self) -> Option<GgmlDType> {
        Some(match self {
            Self::F32 => GgmlDType::F32,
            Self::F16 => GgmlDType::F16,
            Self::Bf16 => GgmlDType::BF16,
            Self::Q4_0 => GgmlDType::Q4_0,
            Self::Q4_1 => GgmlDType::Q4_1,
            Self::Q5_0 => GgmlDType::Q5_0,
            Self::Q5_1 => GgmlDType::Q5_1,
            Self::Q8_0 => GgmlDType::Q8_0,
            Self::Q2K => GgmlDType::Q2K,
            Self::Q3K => GgmlDType::Q3K,
            Self::Q4K => GgmlDType::Q4K,
            Self::Q5K => GgmlDType::Q5K,
            Self::Q6K => GgmlDType::Q6K,
            Self::Iq4Nl | Self::Iq4Xs | Self::Mxfp4 => return None,
        })
    }
}
