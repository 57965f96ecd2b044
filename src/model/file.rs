//! A model whose header has been validated, but whose weights have not been read.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::ModelConfig;
use super::ModelError;
use super::weights::StoredWeights;
use crate::backend::conformance::{DeltaRuleCase, ExpertCase, KernelSelection};
use crate::backend::{BatchLimits, DeviceMemory, LinearSpec, MemoryEstimate};
use crate::gguf::{FileError, Gguf, WeightType};
use crate::tokenizer::{Token, Tokenizer};

/// All of a GGUF file except its matrices, so that a run can be validated before they are loaded.
pub struct ModelFile {
    pub gguf: Gguf,
    pub config: ModelConfig,
    pub tokenizer: Arc<Tokenizer>,
    /// What a GPU must check before it runs this model.
    pub kernels: KernelSelection,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let gguf = Gguf::open(path)?;
        let config = ModelConfig::from_gguf(&gguf)?;
        let limits = BatchLimits { target_rows: 1, max_rows: 1, max_logits: 1, max_draft_step_rows: 0 };
        let kernels = select_kernels(
            &config,
            &StoredWeights::from_gguf(&gguf, &config, config.get_all_layers(), limits)?.linears,
        );
        let tokenizer = Tokenizer::from_gguf(&gguf)?;
        // Only special tokens may lack an embedding. Gemma 3 1B has an unused image token without one.
        if (config.vocab_size..tokenizer.vocab_size()).any(|token| tokenizer.is_text_token(token as Token)) {
            let reason =
                format!("it has {} tokens but only {} embeddings", tokenizer.vocab_size(), config.vocab_size);
            return Err(FileError::corrupted(path, reason).into());
        }
        Ok(Self { gguf, config, tokenizer: Arc::new(tokenizer), kernels })
    }

    /// The minimum of the tokenizer's and the weights' `vocab_size`; either may be padded.
    pub fn count_usable_tokens(&self) -> usize {
        self.tokenizer.vocab_size().min(self.config.vocab_size)
    }

    /// The memory that `layers` need on `device`, apart from their KV cache.
    pub fn estimate_memory(
        &self,
        device: &dyn DeviceMemory,
        layers: Range<usize>,
    ) -> Result<MemoryEstimate, ModelError> {
        let weights =
            StoredWeights::from_gguf(&self.gguf, &self.config, layers, self.config.get_batch_limits(device))?;
        let (estimate, vector_bytes) = (
            device.estimate_memory(&weights.linears),
            weights.vectors.iter().map(|values| size_of_val(&values[..])).sum::<usize>(),
        );
        Ok(MemoryEstimate { weight_bytes: estimate.weight_bytes + vector_bytes, ..estimate })
    }
}

fn select_kernels(config: &ModelConfig, linears: &[LinearSpec]) -> KernelSelection {
    let list_weight_types = |has_experts: bool| {
        let parts =
            linears.iter().filter(|spec| spec.experts.is_some() == has_experts).flat_map(|spec| &spec.parts);
        let used_types = Vec::from_iter(parts.map(|part| part.source.weight_type()));
        WeightType::ALL.into_iter().filter(move |weight_type| used_types.contains(weight_type))
    };
    let (layers, activation) = (config.get_all_layers(), config.activation);
    let weighting = config.layers.iter().find_map(|layer| Some(layer.experts?.weighting));
    let experts = list_weight_types(true)
        .filter_map(|weight_type| Some(ExpertCase { weight_type, weighting: weighting?, activation }));
    KernelSelection {
        weight_types: list_weight_types(false).collect(),
        head_sizes: config.list_kv_shapes(&layers).iter().map(|shape| shape.head_size).collect(),
        experts: experts.collect(),
        delta_rule: (config.get_recurrent_shape(&layers)).map(|shape| DeltaRuleCase {
            head_size: shape.head_size,
            convolution_width: shape.convolution_width,
        }),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::backend::{Activation, CpuBackend, ExpertWeighting, Host};
    use crate::gguf::test_support::{copy_fixture, get_fixture_directory};
    use crate::model::convert::{Quantization, convert_checkpoint};
    use crate::model::random_model::{RandomExperts, RandomModelConfig};

    #[test]
    fn kernel_selection_covers_experts_and_linear_attention() {
        let select_for_model = |model: RandomModelConfig| {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            model.write_gguf(&mut file).unwrap();
            ModelFile::open(file.path()).unwrap().kernels
        };
        let model = RandomModelConfig { weight_type: WeightType::Q8_0, ..RandomModelConfig::SMALL };
        let dense = KernelSelection {
            weight_types: vec![WeightType::Q8_0],
            head_sizes: vec![64],
            experts: Vec::new(),
            delta_rule: None,
        };
        assert_eq!(select_for_model(model), dense);

        let delta_rule = Some(DeltaRuleCase { head_size: 64, convolution_width: 4 });
        assert_eq!(
            select_for_model(RandomModelConfig { is_hybrid: true, ..model }),
            KernelSelection { delta_rule, ..dense.clone() }
        );

        let experts = Some(RandomExperts { expert_count: 2, active_count: 1 });
        let case = ExpertCase {
            weight_type: WeightType::Q8_0,
            weighting: ExpertWeighting::SoftmaxOverSelected,
            activation: Activation::Silu,
        };
        // The router is F32.
        let weight_types = vec![WeightType::F32, WeightType::Q8_0];
        assert_eq!(
            select_for_model(RandomModelConfig { experts, ..model }),
            KernelSelection { weight_types, experts: vec![case], ..dense }
        );
    }

    #[test]
    fn only_experts_change_the_batch_limits_and_add_a_workspace() {
        let cpu = CpuBackend::new(1).unwrap();
        let dense_draft_rows = cpu.get_limits().max_draft_step_rows;
        let cases = [
            ("llama3", 96, dense_draft_rows, false),
            ("llama4-maverick", 512, dense_draft_rows.min(2), true),
        ];
        for (name, target_rows, draft_rows, has_workspace) in cases {
            let file = ModelFile::open(&get_fixture_directory(name).join("model.gguf")).unwrap();
            let limits = file.config.get_batch_limits(&cpu);
            assert_eq!((limits.target_rows, limits.max_draft_step_rows), (target_rows, draft_rows), "{name}");
            let estimate = file.estimate_memory(&Host, file.config.get_all_layers()).unwrap();
            assert_eq!(estimate.workspace_bytes > 0, has_workspace, "{name}");
        }
    }

    #[test]
    fn only_special_tokens_may_lack_an_embedding() {
        for (content, special) in [("<image_soft_token>", true), ("word", false)] {
            let directory = copy_fixture("gemma3");
            let path = directory.path().join("tokenizer.json");
            let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
            let added = tokenizer["added_tokens"].as_array_mut().unwrap();
            let mut extra = added[0].clone();
            (extra["id"], extra["content"], extra["special"]) = (json!(264), json!(content), json!(special));
            added.push(extra);
            std::fs::write(path, tokenizer.to_string()).unwrap();
            let mut file = tempfile::NamedTempFile::new().unwrap();
            convert_checkpoint(directory.path(), Quantization::F32, file.as_file_mut(), &()).unwrap();
            let tokens = ModelFile::open(file.path()).map(|file| file.count_usable_tokens());
            assert_eq!(tokens.ok(), special.then_some(264));
        }
    }
}
