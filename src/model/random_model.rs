//! Models with random weights, dense, with experts or hybrid, to check and time a device without a download.

use std::io::{self, Write};

use candle_core::Tensor;
use candle_core::quantized::QTensor;
use candle_core::quantized::gguf_file::Value;
use rayon::prelude::*;

use crate::backend::conformance::generate_floats;
use crate::gguf::{ALIGNMENT, WeightType, encode_header};
use crate::util::Seed;

/// The standard deviation of the logits. With a lower value, different prompts would mostly sample the same
/// tokens, which overstates prefix sharing.
const LOGIT_DEVIATION: f32 = 4.0;
/// With it, a hybrid's recurrent state lasts for dozens of tokens.
const DECAY_RATE: f32 = -0.02;
const CONVOLUTION_WIDTH: usize = 4;
/// A hybrid's last layer of this many has attention.
const ATTENTION_PERIOD: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct RandomModelConfig {
    pub name: &'static str,
    /// At least 260: the control tokens, the bytes and a space.
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// With `experts`, of one expert.
    pub intermediate_size: usize,
    pub head_count: usize,
    pub kv_head_count: usize,
    pub layer_count: usize,
    /// If present, every feed-forward block is a mixture of experts.
    pub experts: Option<RandomExperts>,
    /// Qwen3.5 instead of Llama: every other layer has linear attention, with as many heads. It excludes `experts`,
    /// and needs an even `layer_count`.
    pub is_hybrid: bool,
    /// The weight type of every matrix except the routers and the convolutions.
    pub weight_type: WeightType,
}

#[derive(Clone, Copy, Debug)]
pub struct RandomExperts {
    pub expert_count: usize,
    /// The experts that each token is routed to.
    pub active_count: usize,
}

impl RandomModelConfig {
    /// The shape of Llama 3.1 8B.
    pub const LLAMA_8B: Self = Self {
        name: "8B",
        vocab_size: 128_256,
        hidden_size: 4096,
        intermediate_size: 14_336,
        head_count: 32,
        kv_head_count: 8,
        layer_count: 32,
        experts: None,
        is_hybrid: false,
        weight_type: WeightType::Q4K,
    };
    /// Two layers of [`Self::LLAMA_8B`], with a smaller vocabulary.
    pub const MEDIUM: Self = Self { name: "medium", vocab_size: 16_384, layer_count: 2, ..Self::LLAMA_8B };
    pub const SMALL: Self = Self {
        name: "small",
        vocab_size: 1024,
        hidden_size: 256,
        intermediate_size: 256,
        head_count: 4,
        kv_head_count: 2,
        layer_count: 2,
        ..Self::LLAMA_8B
    };

    /// Writes the model as a GGUF file. The output is deterministic.
    pub fn write_gguf(self, output: &mut impl Write) -> io::Result<()> {
        let tensors = self.list_tensors();
        let entries =
            tensors.iter().map(|(name, shape)| (name.as_str(), self.get_tensor_type(name), shape.as_slice()));
        output.write_all(&encode_header(&self.build_metadata(), entries))?;
        // One tensor per thread is in memory at once.
        for tensors in tensors.chunks(rayon::current_num_threads()) {
            let stored = tensors.par_iter().map(|(name, shape)| self.generate_tensor(name, shape));
            for mut bytes in stored.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)? {
                bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
                output.write_all(&bytes)?;
            }
        }
        Ok(())
    }

    fn get_tensor_type(self, name: &str) -> WeightType {
        let float_suffixes =
            ["norm.weight", "ffn_gate_inp.weight", "ssm_conv1d.weight", "ssm_a", "ssm_dt.bias"];
        let is_float = float_suffixes.iter().any(|suffix| name.ends_with(suffix));
        if is_float { WeightType::F32 } else { self.weight_type }
    }

    /// A matrix consists of blocks chosen from a small pool, since quantizing is slow.
    fn generate_tensor(self, name: &str, shape: &[usize]) -> candle_core::Result<Vec<u8>> {
        const POOL_BLOCKS: usize = 512;
        let &[_, .., input_size] = shape else {
            let value = if name.ends_with("ssm_a") { DECAY_RATE } else { 1.0 };
            return Ok(value.to_le_bytes().repeat(shape[0]));
        };
        let (weight_type, weight_count) = (self.get_tensor_type(name), shape.iter().product::<usize>());
        // Weights that are uniform up to √(3 / input_size) preserve the variance of their input.
        let gain = if name == "output.weight" { LOGIT_DEVIATION } else { 1.0 };
        let (seed, (block_size, block_bytes)) = (Seed::new(0).with(name), weight_type.block_layout());
        let values = generate_floats(
            seed.at(usize::MAX),
            POOL_BLOCKS * block_size,
            gain * (3.0 / input_size as f32).sqrt(),
        );
        let dtype = weight_type.to_candle_dtype().expect("candle quantizes every type that is generated");
        let pool = QTensor::quantize(&Tensor::new(values, &candle_core::Device::Cpu)?, dtype)?;
        let (pool, mut bytes) =
            (pool.data()?, Vec::with_capacity(weight_type.compute_stored_bytes(weight_count)));
        for block in 0..weight_count / block_size {
            bytes.extend_from_slice(&pool[seed.at(block).below(POOL_BLOCKS) * block_bytes..][..block_bytes]);
        }
        Ok(bytes)
    }

    /// The tensors of a layer's attention or linear attention.
    fn list_mixer_tensors(self, layer: usize) -> Vec<(&'static str, Vec<usize>)> {
        let Self { hidden_size, head_count, .. } = self;
        let head_size = hidden_size / head_count;
        let kv_size = head_size * self.kv_head_count;
        if self.is_hybrid && !(layer + 1).is_multiple_of(ATTENTION_PERIOD) {
            let channel_count = 2 * kv_size + hidden_size;
            return vec![
                ("attn_qkv.weight", vec![channel_count, hidden_size]),
                ("attn_gate.weight", vec![hidden_size, hidden_size]),
                ("ssm_beta.weight", vec![head_count, hidden_size]),
                ("ssm_alpha.weight", vec![head_count, hidden_size]),
                ("ssm_conv1d.weight", vec![channel_count, CONVOLUTION_WIDTH]),
                ("ssm_a", vec![head_count]),
                ("ssm_dt.bias", vec![head_count]),
                ("ssm_norm.weight", vec![head_size]),
                ("ssm_out.weight", vec![hidden_size, hidden_size]),
            ];
        }
        // A hybrid's query projection also yields the output gate.
        let query_size = if self.is_hybrid { 2 * hidden_size } else { hidden_size };
        let mut tensors = vec![
            ("attn_q.weight", vec![query_size, hidden_size]),
            ("attn_k.weight", vec![kv_size, hidden_size]),
            ("attn_v.weight", vec![kv_size, hidden_size]),
            ("attn_output.weight", vec![hidden_size, hidden_size]),
        ];
        if self.is_hybrid {
            tensors.extend(["attn_q_norm.weight", "attn_k_norm.weight"].map(|name| (name, vec![head_size])));
        }
        tensors
    }

    fn list_feed_forward_matrices(self) -> Vec<(String, Vec<usize>)> {
        let Self { hidden_size, intermediate_size, .. } = self;
        let feed_forward = [
            ("ffn_gate", [intermediate_size, hidden_size]),
            ("ffn_up", [intermediate_size, hidden_size]),
            ("ffn_down", [hidden_size, intermediate_size]),
        ];
        let mut matrices = Vec::new();
        match self.experts {
            None => matrices.extend(feed_forward.map(|(name, shape)| (name.to_owned(), shape.to_vec()))),
            Some(RandomExperts { expert_count, .. }) => {
                matrices.push(("ffn_gate_inp".into(), vec![expert_count, hidden_size]));
                matrices.extend(feed_forward.map(|(name, [output_size, input_size])| {
                    (format!("{name}_exps"), vec![expert_count, output_size, input_size])
                }));
            }
        }
        matrices
    }

    fn list_tensors(self) -> Vec<(String, Vec<usize>)> {
        let (table, norm) = (vec![self.vocab_size, self.hidden_size], vec![self.hidden_size]);
        let outer_tensors = [("token_embd", table.clone()), ("output", table), ("output_norm", norm.clone())];
        let mut tensors = Vec::from(outer_tensors.map(|(name, shape)| (format!("{name}.weight"), shape)));
        for layer in 0..self.layer_count {
            let mixer = self.list_mixer_tensors(layer).into_iter();
            tensors.extend(mixer.map(|(name, shape)| (format!("blk.{layer}.{name}"), shape)));
            let feed_forward_norm = if self.is_hybrid { "post_attention_norm" } else { "ffn_norm" };
            let norms = ["attn_norm", feed_forward_norm].map(|name| (name.to_owned(), norm.clone()));
            let parts = self.list_feed_forward_matrices().into_iter().chain(norms);
            tensors.extend(parts.map(|(name, shape)| (format!("blk.{layer}.{name}.weight"), shape)));
        }
        tensors
    }

    /// The vocabulary encodes any text byte by byte, and its other tokens are numbered words.
    fn build_metadata(self) -> Vec<(String, Value)> {
        let [normal, control, byte] = [1, 3, 6].map(Value::I32);
        let mut tokens = Vec::from(["<s>", "</s>"].map(|piece| (piece.to_owned(), control.clone())));
        tokens.extend((0..=u8::MAX).map(|value| (format!("<0x{value:02X}>"), byte.clone())));
        tokens.push(("▁".into(), normal.clone()));
        tokens.extend((tokens.len()..self.vocab_size).map(|id| (format!("▁w{id}"), normal.clone())));
        let (pieces, types) =
            tokens.into_iter().map(|(piece, token_type)| (Value::String(piece), token_type)).unzip();

        let (encode_size, encode_text) =
            (|size: usize| Value::U32(size as u32), |text: &str| Value::String(text.into()));
        let architecture = if self.is_hybrid { "qwen35" } else { "llama" };
        let metadata = [
            ("general.architecture", encode_text(architecture)),
            (&format!("{architecture}.attention.layer_norm_rms_epsilon"), Value::F32(1e-5)),
            ("tokenizer.ggml.model", encode_text("llama")),
            ("tokenizer.ggml.tokens", Value::Array(pieces)),
            ("tokenizer.ggml.token_type", Value::Array(types)),
            ("tokenizer.ggml.scores", Value::Array(vec![Value::F32(0.0); self.vocab_size])),
            ("tokenizer.ggml.bos_token_id", encode_size(0)),
            ("tokenizer.ggml.eos_token_id", encode_size(1)),
            (
                "tokenizer.chat_template",
                encode_text("<s>{% for message in messages %}{{ message.content }}</s>{% endfor %}"),
            ),
        ];
        let sizes = (self.list_sizes().into_iter())
            .map(|(key, size)| (format!("{architecture}.{key}"), encode_size(size)));
        metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).chain(sizes).collect()
    }

    /// The integer hyperparameters, by their key after the architecture.
    fn list_sizes(self) -> Vec<(&'static str, usize)> {
        let head_size = self.hidden_size / self.head_count;
        let mut sizes = vec![
            ("context_length", 8192),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("block_count", self.layer_count),
            ("attention.head_count", self.head_count),
            ("attention.head_count_kv", self.kv_head_count),
            ("rope.dimension_count", head_size),
        ];
        if let Some(RandomExperts { expert_count, active_count }) = self.experts {
            sizes.extend([("expert_count", expert_count), ("expert_used_count", active_count)]);
        }
        if self.is_hybrid {
            sizes.extend([
                ("full_attention_interval", ATTENTION_PERIOD),
                ("ssm.group_count", self.kv_head_count),
                ("ssm.time_step_rank", self.head_count),
                ("ssm.state_size", head_size),
                ("ssm.inner_size", self.hidden_size),
                ("ssm.conv_kernel", CONVOLUTION_WIDTH),
            ]);
        }
        sizes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::CpuBackend;
    use crate::model::{ModelFile, compute_uncached};

    #[test]
    fn llama_8b_has_the_published_weight_count() {
        let tensors = RandomModelConfig::LLAMA_8B.list_tensors();
        assert_eq!(
            tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum::<usize>(),
            8_030_261_248
        );
    }

    #[test]
    fn mixtral_shape_has_the_published_weight_count() {
        let experts = Some(RandomExperts { expert_count: 8, active_count: 2 });
        let tensors =
            RandomModelConfig { vocab_size: 32_000, experts, ..RandomModelConfig::LLAMA_8B }.list_tensors();
        assert_eq!(
            tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum::<usize>(),
            46_702_792_704
        );
    }

    #[test]
    fn batched_experts_give_each_prefix_its_unbatched_logits() {
        let experts = Some(RandomExperts { expert_count: 5, active_count: 2 });
        let mut output = tempfile::NamedTempFile::new().unwrap();
        RandomModelConfig { experts, ..RandomModelConfig::SMALL }.write_gguf(&mut output).unwrap();
        let ModelFile { gguf, config, .. } = ModelFile::open(output.path()).unwrap();
        assert_eq!(
            config.get_expert_shape().map(|shape| (shape.expert_count, shape.active_count)),
            Some((5, 2))
        );
        let (cpu, tokens) = (CpuBackend::new(2).unwrap(), [3, 500, 77, 1000, 260, 9]);
        let [[batched, _], [prefix, _]] =
            [6, 2].map(|count| compute_uncached(&cpu, &gguf, &config, &tokens[..count]));
        assert_eq!(batched[..2], prefix);
    }
}
