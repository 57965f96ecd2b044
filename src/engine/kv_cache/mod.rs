//! The paged KV cache: its size, the prefix tree that indexes it, and page allocation and eviction.

mod config;
mod eviction;
mod manager;
mod prefix_tree;
mod sample_table;
mod state_pool;

pub use config::{CacheFootprint, CacheRequirement, KvCacheConfig, MEGABYTE};
pub use eviction::PageAccess;
pub use manager::{KvCacheManager, OutOfPages};
pub use prefix_tree::{NodeId, PrefixTree, ROOT};
pub use sample_table::SampleKey;
pub use state_pool::{OwnerKind, Snapshot, StateClaim, StateOwner, StatePool};
