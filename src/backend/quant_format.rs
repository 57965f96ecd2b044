//! The quantized GGML types: the parameters of each, and the unpacking of its GGUF blocks.
//!
//! In every type, `weight = scale × (quant - zero_point) + min`, with one scale and min per sub-block.

use half::f16;

use crate::gguf::WeightType;

/// The number of consecutive inputs that share an activation scale, which is also the smallest quantized GGUF
/// block.
pub const BLOCK_SIZE: usize = 32;
/// The number of weights in a GGUF block of a K-quant or IQ4_XS.
const SUPER_BLOCK_SIZE: usize = 256;

/// The codebook of IQ4_NL and IQ4_XS, with 128 added to make it unsigned.
const IQ4_VALUES: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
/// Twice the values of the 4-bit float E2M1, with 16 added to make them unsigned.
const MXFP4_VALUES: [u8; 16] = [16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4];
/// The largest [`UnpackedBlock::scale_exponent`] at which the largest MXFP4 value, 12, is a finite `f32`.
const MAX_SCALE_EXPONENT: u8 = 251;

/// The parameters that map a type's quants to weights.
#[derive(Clone, Copy)]
pub struct PackedLayout {
    /// The number of weights in a GGUF block: 32 or 256.
    pub group_size: usize,
    /// The number of weights that share a scale: 16 or 32.
    pub sub_block_size: usize,
    /// A quant is split into a low and a high bit field. Each has 0, 1, 2, 4 or 8 bits, so that fields fill a
    /// byte.
    pub low_bits: usize,
    pub high_bits: usize,
    /// `None` for a type that has mins instead.
    pub zero_point: Option<i32>,
    /// If present, a quant is an index into it, and `zero_point` applies to the entry.
    pub lookup_table: Option<[u8; 16]>,
    /// Whether the scale is [`UnpackedBlock::scale_exponent`] instead of an `f16`.
    pub has_exponent_scales: bool,
    /// Whether a sub-block's scale and min are the low and the high nibble of one byte.
    pub has_nibble_scales: bool,
}

impl PackedLayout {
    const fn new(
        weight_type: WeightType,
        sub_block_size: usize,
        bits: (usize, usize),
        zero_point: Option<i32>,
    ) -> Self {
        let lookup_table = match weight_type {
            WeightType::Iq4Nl | WeightType::Iq4Xs => Some(IQ4_VALUES),
            WeightType::Mxfp4 => Some(MXFP4_VALUES),
            _ => None,
        };
        let has_nibble_scales = matches!(weight_type, WeightType::Q2K);
        Self {
            group_size: weight_type.block_layout().0,
            sub_block_size,
            low_bits: bits.0,
            high_bits: bits.1,
            zero_point,
            lookup_table,
            has_exponent_scales: matches!(weight_type, WeightType::Mxfp4),
            has_nibble_scales,
        }
    }

    pub const fn has_min(self) -> bool {
        self.zero_point.is_none()
    }

    pub const fn has_sub_block_scales(self) -> bool {
        self.group_size == SUPER_BLOCK_SIZE
    }
}

/// The fields of one GGUF block, with one byte per quant.
#[derive(Default)]
pub struct UnpackedBlock {
    pub scale: f16,
    pub min: f16,
    /// The exponent field of an `f32` scale whose other bits are zero.
    pub scale_exponent: u8,
    /// The bits of an `i8` factor of `scale` for each sub-block.
    pub sub_block_scales: [u8; 16],
    /// The bits of an `i8` factor of `min` for each sub-block.
    pub sub_block_mins: [u8; 16],
    pub quants: [[u8; BLOCK_SIZE]; SUPER_BLOCK_SIZE / BLOCK_SIZE],
}

pub trait QuantFormat: Copy + Send + Sync {
    const TYPE: WeightType;
    const LAYOUT: PackedLayout;

    /// Unpacks the GGUF block `stored`. Writes only the fields of `unpacked` that this format uses.
    fn unpack_block(stored: &[u8], unpacked: &mut UnpackedBlock);
}

impl UnpackedBlock {
    /// Whether every weight of the block is finite.
    #[inline(always)]
    pub fn is_finite(&self) -> bool {
        self.scale.is_finite() & self.min.is_finite() & (self.scale_exponent <= MAX_SCALE_EXPONENT)
    }

    /// The `[scale, min]` of the sub-block at `index`, so that `weight = scale × (quant - zero_point) + min`.
    pub fn compute_scale_and_min(&self, layout: PackedLayout, index: usize) -> [f32; 2] {
        let (scale, min) = (self.sub_block_scales[index], self.sub_block_mins[index]);
        let [scale, min] = match layout {
            PackedLayout { has_exponent_scales: true, .. } => {
                return [f32::from_bits(u32::from(self.scale_exponent) << 23), 0.0];
            }
            PackedLayout { has_nibble_scales: true, .. } => [scale & 15, scale >> 4],
            _ if layout.has_sub_block_scales() => [scale, min],
            _ => [1, 1],
        };
        [self.scale.to_f32() * f32::from(scale as i8), self.min.to_f32() * f32::from(min as i8)]
    }
}

/// A [`QuantFormat`] that is selected at run time.
#[derive(Clone, Copy)]
pub struct DynQuantFormat {
    pub layout: PackedLayout,
    pub unpack: fn(&[u8], &mut UnpackedBlock),
}

impl DynQuantFormat {
    /// `None` for a floating-point type.
    pub fn from_weight_type(weight_type: WeightType) -> Option<Self> {
        match_quant_format!(weight_type, |Format| Some(Self { layout: Format::LAYOUT, unpack: Format::unpack_block }), {
            WeightType::F32 | WeightType::F16 | WeightType::Bf16 => None,
        })
    }
}

/// A `match` on `$weight_type`: evaluates `$body` with `$alias` as the [`QuantFormat`] of a quantized type, or
/// else one of `$float_arms`.
macro_rules! match_quant_format {
    ($weight_type:expr, |$alias:ident| $body:expr, $float_arms:tt) => {
        match_quant_format!(
            $weight_type, $alias, $body, $float_arms, Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2K Q3K Q4K Q5K Q6K Iq4Nl Iq4Xs Mxfp4
        )
    };
    ($weight_type:expr, $alias:ident, $body:expr, { $($float_arms:tt)* }, $($name:ident)*) => {
        match $weight_type {
            $(WeightType::$name => {
                type $alias = $crate::backend::quant_format::$name;
                $body
            })*
            $($float_arms)*
        }
    };
}
pub(super) use match_quant_format;

/// Defines a [`QuantFormat`]. `bits` is `(low_bits, high_bits)`. The byte offsets in each `$unpack` follow
/// ggml's `block_*` structs.
macro_rules! quant_format {
    ($name:ident, sub_block_size: $sub_block_size:expr, bits: $bits:expr, zero_point: $zero_point:expr, |$stored:ident, $unpacked:ident| $unpack:block) => {
        #[derive(Clone, Copy)]
        pub struct $name;

        impl QuantFormat for $name {
            const TYPE: WeightType = WeightType::$name;
            const LAYOUT: PackedLayout = PackedLayout::new(Self::TYPE, $sub_block_size, $bits, $zero_point);

            #[inline(always)]
            fn unpack_block($stored: &[u8], $unpacked: &mut UnpackedBlock) $unpack
        }
    };
}

quant_format!(Q8_0, sub_block_size: 32, bits: (8, 0), zero_point: Some(128), |stored, unpacked| {
    unpacked.scale = read_f16(stored, 0);
    unpacked.quants[0] = extract_bit_field(&stored[2..], 0, 8).map(|quant| quant ^ 0x80);
});

quant_format!(Q4_0, sub_block_size: 32, bits: (4, 0), zero_point: Some(8), |stored, unpacked| {
    unpacked.scale = read_f16(stored, 0);
    unpacked.quants[0] = unpack_nibbles(&stored[2..]);
});

quant_format!(Iq4Nl, sub_block_size: 32, bits: (4, 0), zero_point: Some(128), |stored, unpacked| { Q4_0::unpack_block(stored, unpacked) });

quant_format!(Mxfp4, sub_block_size: 32, bits: (4, 0), zero_point: Some(16), |stored, unpacked| {
    // The E8M0 scale is halved, because the table is doubled. The two scales that become subnormal are flushed to zero.
    unpacked.scale_exponent = stored[0].saturating_sub(1);
    unpacked.quants[0] = unpack_nibbles(&stored[1..]);
});

quant_format!(Q4_1, sub_block_size: 32, bits: (4, 0), zero_point: None, |stored, unpacked| {
    (unpacked.scale, unpacked.min) = (read_f16(stored, 0), read_f16(stored, 2));
    unpacked.quants[0] = unpack_nibbles(&stored[4..]);
});

quant_format!(Q5_0, sub_block_size: 32, bits: (4, 1), zero_point: Some(16), |stored, unpacked| {
    unpacked.scale = read_f16(stored, 0);
    unpacked.quants[0] = join_bit_fields(unpack_nibbles(&stored[6..]), unpack_bits(&stored[2..]), 4);
});

quant_format!(Q5_1, sub_block_size: 32, bits: (4, 1), zero_point: None, |stored, unpacked| {
    (unpacked.scale, unpacked.min) = (read_f16(stored, 0), read_f16(stored, 2));
    unpacked.quants[0] = join_bit_fields(unpack_nibbles(&stored[8..]), unpack_bits(&stored[4..]), 4);
});

quant_format!(Q2K, sub_block_size: 16, bits: (2, 0), zero_point: None, |stored, unpacked| {
    (unpacked.scale, unpacked.min) = (read_f16(stored, 80), -read_f16(stored, 82));
    unpacked.sub_block_scales.copy_from_slice(&stored[..16]);
    for block in 0..8 {
        unpacked.quants[block] = extract_block_field(&stored[16..], block, 2);
    }
});

quant_format!(Q3K, sub_block_size: 16, bits: (2, 1), zero_point: Some(4), |stored, unpacked| {
    unpacked.scale = read_f16(stored, 108);
    for sub_block in 0..16 {
        let low = stored[96 + sub_block % 8] >> (sub_block / 8 * 4) & 15;
        let high = stored[104 + sub_block % 4] >> (sub_block / 4 * 2) & 3;
        unpacked.sub_block_scales[sub_block] = (low | high << 4).wrapping_sub(32);
    }
    for block in 0..8 {
        unpacked.quants[block] = join_bit_fields(extract_block_field(&stored[32..], block, 2), extract_block_field(stored, block, 1), 2);
    }
});

quant_format!(Q4K, sub_block_size: 32, bits: (4, 0), zero_point: None, |stored, unpacked| {
    unpack_six_bit_scales(stored, unpacked);
    for block in 0..8 {
        unpacked.quants[block] = extract_block_field(&stored[16..], block, 4);
    }
});

quant_format!(Q5K, sub_block_size: 32, bits: (4, 1), zero_point: None, |stored, unpacked| {
    unpack_six_bit_scales(stored, unpacked);
    for block in 0..8 {
        unpacked.quants[block] = join_bit_fields(extract_block_field(&stored[48..], block, 4), extract_block_field(&stored[16..], block, 1), 4);
    }
});

quant_format!(Q6K, sub_block_size: 16, bits: (4, 2), zero_point: Some(32), |stored, unpacked| {
    unpacked.scale = read_f16(stored, 208);
    unpacked.sub_block_scales.copy_from_slice(&stored[192..208]);
    for block in 0..8 {
        let low = extract_bit_field(&stored[block / 4 * 64 + block % 2 * 32..], block % 4 / 2 * 4, 4);
        unpacked.quants[block] = join_bit_fields(low, extract_block_field(&stored[128..], block, 2), 4);
    }
});

quant_format!(Iq4Xs, sub_block_size: 32, bits: (4, 0), zero_point: Some(128), |stored, unpacked| {
    unpacked.scale = read_f16(stored, 0);
    for block in 0..8 {
        let low = stored[4 + block / 2] >> (block % 2 * 4) & 15;
        let high = stored[2 + block / 4] >> (block % 4 * 2) & 3;
        unpacked.sub_block_scales[block] = (low | high << 4).wrapping_sub(32);
        unpacked.quants[block] = unpack_nibbles(&stored[8 + 16 * block..]);
    }
});

/// Unpacks the 16-byte header of Q4_K and Q5_K: two `f16` factors, then 8 scales and 8 mins of 6 bits each.
#[inline(always)]
fn unpack_six_bit_scales(stored: &[u8], unpacked: &mut UnpackedBlock) {
    (unpacked.scale, unpacked.min) = (read_f16(stored, 0), -read_f16(stored, 2));
    for sub_block in 0..4 {
        let (scale, min, shared_bits) =
            (stored[4 + sub_block], stored[8 + sub_block], stored[12 + sub_block]);
        (unpacked.sub_block_scales[sub_block], unpacked.sub_block_mins[sub_block]) = (scale & 63, min & 63);
        (unpacked.sub_block_scales[sub_block + 4], unpacked.sub_block_mins[sub_block + 4]) =
            (shared_bits & 15 | scale >> 6 << 4, shared_bits >> 4 | min >> 6 << 4);
    }
}

#[inline(always)]
fn read_f16(stored: &[u8], offset: usize) -> f16 {
    f16::from_le_bytes([stored[offset], stored[offset + 1]])
}

/// Extracts the bits `first_bit..first_bit + width` from each of the first 32 bytes of `stored`.
#[inline(always)]
fn extract_bit_field(stored: &[u8], first_bit: usize, width: usize) -> [u8; BLOCK_SIZE] {
    let mut quants: [u8; BLOCK_SIZE] = *stored.first_chunk().expect("a stored block is complete");
    for quant in &mut quants {
        *quant = *quant >> first_bit & u8::MAX >> (8 - width);
    }
    quants
}

/// Extracts the `width`-bit field of `block`, where consecutive blocks share 32 bytes from the low bits up.
#[inline(always)]
fn extract_block_field(stored: &[u8], block: usize, width: usize) -> [u8; BLOCK_SIZE] {
    extract_bit_field(&stored[block * width / 8 * BLOCK_SIZE..], block * width % 8, width)
}

/// Returns the low nibbles of the first 16 bytes of `stored`, followed by their high nibbles.
#[inline(always)]
fn unpack_nibbles(stored: &[u8]) -> [u8; BLOCK_SIZE] {
    let mut quants = [0; BLOCK_SIZE];
    for (index, byte) in stored[..16].iter().enumerate() {
        (quants[index], quants[index + 16]) = (byte & 15, byte >> 4);
    }
    quants
}

/// Returns the 32 bits of a little-endian word, least significant first.
#[inline(always)]
fn unpack_bits(stored: &[u8]) -> [u8; BLOCK_SIZE] {
    let word = u32::from_le_bytes(*stored.first_chunk().expect("a stored block is complete"));
    std::array::from_fn(|index| (word >> index & 1) as u8)
}

#[inline(always)]
fn join_bit_fields(mut low: [u8; BLOCK_SIZE], high: [u8; BLOCK_SIZE], low_bits: usize) -> [u8; BLOCK_SIZE] {
    for index in 0..BLOCK_SIZE {
        low[index] |= high[index] << low_bits;
    }
    low
}
