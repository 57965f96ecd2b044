//! Encodes sampler requests for sampler.cu, and decodes its results.

use bytemuck::{Pod, Zeroable};

use super::CudaBackend;
use super::driver::Argument::{Count, Pointer};
use super::driver::{Address, DeviceBuffer};
use super::modules::ModuleKind;
use super::tensor::LinearOutput;
use crate::backend::{
    DeviceError, PendingSamples, Pooling, SampledToken, SamplerOperation, SamplerOutput, SamplerRequest,
};

/// As `first_token`, marks a request to sample; as a result, marks logits that define no distribution.
const NONE: u32 = u32::MAX;

/// `SamplerRequest` in sampler.cu, which documents the fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EncodedRequest {
    first_row: u32,
    row_count: u32,
    vocab_size: u32,
    quantile_rank: u32,
    inverse_temperature: f32,
    top_p: f32,
    key: [u32; 2],
    first_token: u32,
    token_count: u32,
}

/// The buffers that consecutive launches reuse. Stream order keeps one launch from overwriting another's.
#[derive(Default)]
pub struct SamplerBuffers {
    /// The row addresses, the requests and the scored tokens.
    inputs: Option<DeviceBuffer>,
    /// A result per request, then a dissent per row, then a normalizer per row.
    outputs: Option<DeviceBuffer>,
    /// One row of pooled scores per block.
    pooled: Option<DeviceBuffer>,
}

#[derive(Default)]
struct EncodedRequests {
    requests: Vec<EncodedRequest>,
    row_addresses: Vec<Address>,
    scored_tokens: Vec<u32>,
}

impl EncodedRequests {
    fn push(
        &mut self,
        &SamplerRequest { ref rows, vocab_size, operation }: &SamplerRequest<(&LinearOutput, usize)>,
    ) {
        assert!(!rows.is_empty() && rows.iter().all(|(logits, _)| vocab_size <= logits.values.stride));
        let common = EncodedRequest {
            first_row: self.row_addresses.len() as u32,
            row_count: rows.len() as u32,
            vocab_size: vocab_size as u32,
            ..EncodedRequest::zeroed()
        };
        self.row_addresses.extend(rows.iter().map(|&(logits, row)| logits.values.get_row(row)));
        self.requests.push(match operation {
            SamplerOperation::Sample { pooling, sampling, rng_key } => EncodedRequest {
                quantile_rank: match pooling {
                    Pooling::Lowest(rank) => rank.clamp(1, rows.len()) as u32,
                    Pooling::GeometricMean => 0,
                },
                inverse_temperature: if sampling.is_greedy() { 0.0 } else { 1.0 / sampling.temperature },
                top_p: sampling.top_p,
                key: [rng_key.bits() as u32, (rng_key.bits() >> 32) as u32],
                first_token: NONE,
                ..common
            },
            SamplerOperation::Logprob { tokens } => {
                assert!(tokens.iter().all(|&token| (token as usize) < vocab_size));
                let first_token = self.scored_tokens.len() as u32;
                self.scored_tokens.extend(tokens);
                EncodedRequest { first_token, token_count: tokens.len() as u32, ..common }
            }
        });
    }
}

impl SamplerBuffers {
    pub fn launch(
        &mut self,
        backend: &CudaBackend,
        requests: &[SamplerRequest<(&LinearOutput, usize)>],
    ) -> Result<PendingSamples, DeviceError> {
        let mut encoded = EncodedRequests::default();
        requests.iter().for_each(|request| encoded.push(request));
        let sections: [&[u8]; 3] = [
            bytemuck::cast_slice(&encoded.row_addresses),
            bytemuck::cast_slice(&encoded.requests),
            bytemuck::cast_slice(&encoded.scored_tokens),
        ];
        let (driver, bytes) = (&backend.driver, sections.concat());
        let (request_count, row_count) = (requests.len(), encoded.row_addresses.len());
        // A block fills a multiprocessor, and takes further requests in a loop.
        let block_count = request_count.min(driver.get_properties().multiprocessor_count);
        let pooled_stride = requests
            .iter()
            .filter(|request| request.rows.len() > 1)
            .map(|request| request.vocab_size)
            .max()
            .unwrap_or(0);
        let pooled_bytes = 4 * block_count * pooled_stride;

        let inputs = DeviceBuffer::reserve(&mut self.inputs, driver, bytes.len())?;
        let outputs = DeviceBuffer::reserve(&mut self.outputs, driver, 4 * (request_count + 2 * row_count))?;
        let pooled = DeviceBuffer::reserve(&mut self.pooled, driver, pooled_bytes)?;
        inputs.upload(0, &bytes)?;
        let [address_bytes, request_bytes, token_bytes] = sections.map(<[u8]>::len);
        let arguments = [
            Pointer(outputs.get_address(0, 4 * request_count)),
            Pointer(outputs.get_address(4 * request_count, 4 * row_count)),
            Pointer(outputs.get_address(4 * (request_count + row_count), 4 * row_count)),
            Pointer(pooled.get_address(0, pooled_bytes)),
            Pointer(inputs.get_address(address_bytes, request_bytes)),
            Pointer(inputs.get_address(0, address_bytes)),
            Pointer(inputs.get_address(address_bytes + request_bytes, token_bytes)),
            Count(request_count),
            Count(pooled_stride),
        ];
        if request_count > 0 {
            let kernels = backend.load_kernels(ModuleKind::Sampler)?;
            // SAFETY: the extents are checked above, and those of the logits in `push`.
            unsafe { kernels.launch("run_sampler", [block_count, 1], &arguments) }?;
        }

        // At least one word, so that a step without requests is awaited too.
        let wait_for_words = outputs.download(0, (request_count + row_count).max(1))?;
        Ok(Box::new(move || {
            let words = wait_for_words()?;
            let (results, dissent) = words.split_at(request_count);
            Ok(encoded
                .requests
                .iter()
                .zip(results)
                .map(|(request, &result)| decode_result(request, result, dissent))
                .collect())
        }))
    }
}

fn decode_result(request: &EncodedRequest, result: u32, dissent: &[u32]) -> SamplerOutput {
    let is_logprob = request.first_token != NONE;
    if is_logprob && !f32::from_bits(result).is_nan() {
        return SamplerOutput::Logprob(f32::from_bits(result));
    }
    if is_logprob || result == NONE {
        return SamplerOutput::NonFinite;
    }
    let pooled_row_count = if request.row_count > 1 { request.row_count as usize } else { 0 };
    let dissent =
        dissent[request.first_row as usize..][..pooled_row_count].iter().map(|&percent| percent as u8);
    SamplerOutput::Token(SampledToken { token: result, dissent: dissent.collect() })
}
