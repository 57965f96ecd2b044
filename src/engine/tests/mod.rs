//! Tests of the engine on tiny random-weight models, with the uncached decoder as the reference.

mod architectures;
mod drafts;
mod generation;
mod hybrid;
mod long_rope;
mod prefix_cache;
mod replay;
mod request_lifecycle;
mod scheduling;
mod scoring;
mod test_engine;
mod workload;
