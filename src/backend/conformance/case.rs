//! The conformance cases, and which of them a model needs.

use std::fmt;

use super::{AttentionCase, DeltaRuleCase, ExpertCase};
use crate::backend::{Activation, ExpertWeighting};
use crate::gguf::WeightType;

/// An f16 rounding errs by up to 2⁻¹¹ = 4.9e-4, and a pipeline has up to eight of them.
const F16_TOLERANCE: f64 = 4e-3;
/// The CPU rounds the inputs of a quantized product to 8 bits, an error of 0.4% to 0.8%.
const QUANTIZED_TOLERANCE: f64 = 0.02;
/// An expert has three such products, whose errors are independent.
const QUANTIZED_EXPERT_TOLERANCE: f64 = 0.035;

/// The operation that a conformance case checks.
#[derive(Clone, Copy, Debug)]
pub enum Case {
    Embedding(WeightType),
    /// With a bias. Except for F16, it follows a gate and has more columns than a GPU's copy pipeline holds at once.
    Linear(WeightType),
    /// With gains so large that its output exceeds f16's range, and with a norm and both scales in the update.
    Norm,
    /// SiLU has a residual wider than a GPU's block. GELU has such an output, which also exceeds f16's range.
    Gate(Activation),
    /// On selected rows, from an unnormalized residual that exceeds f16's range.
    PerLayerGate,
    /// With a gate, on branches that exceed f16's range; or with norms.
    Merge {
        has_norms: bool,
    },
    SoftCap,
    Attention(AttentionCase),
    Experts(ExpertCase),
    DeltaRule(DeltaRuleCase),
}

/// What decides which kernels a model uses. Every case that needs no kernel of its own is checked for every model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KernelSelection {
    /// Of its dense matrices.
    pub weight_types: Vec<WeightType>,
    /// One for each of its KV caches.
    pub head_sizes: Vec<usize>,
    /// One for each weight type of its experts.
    pub experts: Vec<ExpertCase>,
    pub delta_rule: Option<DeltaRuleCase>,
}

impl KernelSelection {
    /// Each case follows those that it depends on.
    pub fn list_cases(&self) -> Vec<Case> {
        let mut cases = vec![Case::Embedding(WeightType::F16), Case::Linear(WeightType::F16), Case::Norm];
        cases.extend([Activation::Silu, Activation::Gelu, Activation::ClampedSilu].map(Case::Gate));
        cases.extend([false, true].map(|has_norms| Case::Merge { has_norms }));
        cases.extend([Case::PerLayerGate, Case::SoftCap]);
        for &weight_type in self.weight_types.iter().filter(|&&weight_type| weight_type != WeightType::F16) {
            cases.extend([Case::Embedding(weight_type), Case::Linear(weight_type)]);
        }
        cases.extend(
            self.head_sizes.iter().copied().flat_map(AttentionCase::list_for_head_size).map(Case::Attention),
        );
        cases.extend(self.experts.iter().copied().map(Case::Experts));
        cases.extend(self.delta_rule.map(Case::DeltaRule));
        cases
    }
}

impl Case {
    pub fn list_all() -> Vec<Self> {
        let variants = [
            (ExpertWeighting::SoftmaxOverSelected, Activation::ClampedSilu),
            (ExpertWeighting::SoftmaxOverAll, Activation::Gelu),
            (ExpertWeighting::SigmoidOnInput, Activation::Silu),
        ];
        // The first three weight types are the float types, so each variant has a case with a tight tolerance.
        let experts = (WeightType::ALL.into_iter().zip(variants.into_iter().cycle()))
            .map(|(weight_type, (weighting, activation))| ExpertCase { weight_type, weighting, activation });
        let selection = KernelSelection {
            weight_types: WeightType::ALL.into(),
            head_sizes: vec![128],
            experts: experts.collect(),
            delta_rule: Some(DeltaRuleCase { head_size: 128, convolution_width: 4 }),
        };
        let mut cases = selection.list_cases();
        cases.extend(AttentionCase::OTHER_SHAPES.map(Self::Attention));
        cases.push(Self::DeltaRule(DeltaRuleCase { head_size: 48, convolution_width: 2 }));
        cases
    }

    /// A short list that launches every kernel that uses shared memory.
    pub fn list_representative() -> Vec<Self> {
        let weight_type = WeightType::Q4K;
        let (weighting, activation) = (ExpertWeighting::SoftmaxOverSelected, Activation::Silu);
        let selection = KernelSelection {
            weight_types: vec![weight_type],
            head_sizes: vec![128, 256],
            experts: vec![ExpertCase { weight_type, weighting, activation }],
            delta_rule: Some(DeltaRuleCase { head_size: 128, convolution_width: 4 }),
        };
        selection.list_cases()
    }

    pub(super) fn get_tolerance(self) -> f64 {
        match self {
            Self::Linear(weight_type) if weight_type.is_quantized() => QUANTIZED_TOLERANCE,
            Self::Experts(case) if case.weight_type.is_quantized() => QUANTIZED_EXPERT_TOLERANCE,
            _ => F16_TOLERANCE,
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedding(weight_type) => write!(f, "embedding, {weight_type:?}"),
            Self::Linear(weight_type) => write!(f, "matrix product, {weight_type:?}"),
            Self::Norm => write!(f, "residual and norm"),
            Self::Gate(activation) => write!(f, "gate, {activation:?}"),
            Self::PerLayerGate => write!(f, "per-layer input"),
            Self::Merge { has_norms } => {
                write!(f, "shared expert, {}", if *has_norms { "norms" } else { "gate" })
            }
            Self::SoftCap => write!(f, "logit soft-capping"),
            Self::Attention(case) => case.fmt(f),
            Self::Experts(ExpertCase { weight_type, weighting, .. }) => {
                write!(f, "experts, {weight_type:?}, {weighting:?}")
            }
            Self::DeltaRule(case) => write!(f, "delta rule, heads of {}", case.head_size),
        }
    }
}
