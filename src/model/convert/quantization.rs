//! The quantization schemes, and the weight type that each selects for a tensor.

use std::fmt;
use std::str::FromStr;

use crate::gguf::WeightType;

/// A quantization scheme, named as in llama.cpp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantization {
    name: &'static str,
    base_type: WeightType,
    /// Whether some [`TensorRole::Sensitive`] matrices use Q6_K instead of `base_type`.
    is_mixed: bool,
    /// The value of `general.file_type`.
    pub(super) file_type: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("a checkpoint cannot be quantized to {0:?}; choose one of {names}", names = format_names())]
pub struct UnknownQuantization(String);

fn format_names() -> String {
    Quantization::ALL.map(|quantization| quantization.name).join(", ")
}

/// The function of a tensor in the model, which determines its precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TensorRole {
    /// Small and sensitive to rounding: vectors, routers, convolutions and the delta rule's gates.
    Float,
    Matrix,
    /// A small matrix that keeps at least 8 bits per weight.
    Precise,
    /// The matrix that computes logits: the token embedding if the weights are tied.
    OutputHead,
    /// The value or down projection of layer `layer_index`, in a model with `layer_count` layers.
    Sensitive {
        layer_index: usize,
        layer_count: usize,
    },
}

impl Quantization {
    pub const F32: Self = Self::new_uniform("F32", WeightType::F32, 0);
    pub const Q8_0: Self = Self::new_uniform("Q8_0", WeightType::Q8_0, 7);
    pub const ALL: [Self; 15] = [
        Self::F32,
        Self::new_uniform("F16", WeightType::F16, 1),
        Self::new_uniform("BF16", WeightType::Bf16, 32),
        Self::Q8_0,
        Self::new_uniform("Q6_K", WeightType::Q6K, 18),
        Self { is_mixed: true, ..Self::new_uniform("Q5_K_M", WeightType::Q5K, 17) },
        Self::new_uniform("Q5_K", WeightType::Q5K, 16),
        Self::new_uniform("Q5_1", WeightType::Q5_1, 9),
        Self::new_uniform("Q5_0", WeightType::Q5_0, 8),
        Self { is_mixed: true, ..Self::new_uniform("Q4_K_M", WeightType::Q4K, 15) },
        Self::new_uniform("Q4_K", WeightType::Q4K, 14),
        Self::new_uniform("Q4_1", WeightType::Q4_1, 3),
        Self::new_uniform("Q4_0", WeightType::Q4_0, 2),
        Self::new_uniform("Q3_K", WeightType::Q3K, 11),
        Self::new_uniform("Q2_K", WeightType::Q2K, 10),
    ];

    const fn new_uniform(name: &'static str, base_type: WeightType, file_type: u32) -> Self {
        Self { name, base_type, is_mixed: false, file_type }
    }

    /// A lower bound on the size of `weight_count` weights.
    pub fn estimate_bytes(self, weight_count: u64) -> u64 {
        let (block_size, block_bytes) = self.base_type.block_layout();
        (weight_count / block_size as u64).saturating_mul(block_bytes as u64)
    }

    /// Selects the weight type of a tensor with `column_count` weights per row.
    pub(super) fn select_weight_type(self, role: TensorRole, column_count: usize) -> WeightType {
        use WeightType::*;
        let preferred_type = match role {
            TensorRole::Float => F32,
            _ if matches!(self.base_type, F32 | F16 | Bf16 | Q8_0) => self.base_type,
            TensorRole::Precise => Q8_0,
            TensorRole::OutputHead => Q6K,
            TensorRole::Sensitive { layer_index, layer_count }
                if self.is_mixed && is_high_precision_layer(layer_index, layer_count) =>
            {
                Q6K
            }
            _ => self.base_type,
        };
        // `column_count` must be a multiple of the block size. Otherwise, fall back to a type with smaller
        // blocks and at least as many bits per weight, and then to F16.
        let fallback_type = match preferred_type {
            Q2K | Q3K => Q4_0,
            Q4K => Q5_0,
            Q5K => Q5_1,
            _ => Q8_0,
        };
        [preferred_type, fallback_type]
            .into_iter()
            .find(|weight_type| column_count.is_multiple_of(weight_type.block_layout().0))
            .unwrap_or(F16)
    }
}

/// llama.cpp's rule: the first and last eighth of the layers, and every third layer between them.
fn is_high_precision_layer(layer_index: usize, layer_count: usize) -> bool {
    let middle_layers = layer_count / 8..layer_count * 7 / 8;
    !middle_layers.contains(&layer_index) || (layer_index - middle_layers.start) % 3 == 2
}

impl Default for Quantization {
    fn default() -> Self {
        Self::Q8_0
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name)
    }
}

impl FromStr for Quantization {
    type Err = UnknownQuantization;

    fn from_str(name: &str) -> Result<Self, UnknownQuantization> {
        let matching_scheme =
            Self::ALL.into_iter().find(|quantization| quantization.name.eq_ignore_ascii_case(name));
        matching_scheme.ok_or_else(|| UnknownQuantization(name.into()))
    }
}
