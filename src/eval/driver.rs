//! The loop that every command uses to keep the engine supplied with work.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use futures::{StreamExt, TryStreamExt, stream};

use crate::engine::Engine;
use crate::error::Error;

/// Runs `run_item` concurrently on all `items` and returns the outputs in item order, or the first error.
///
/// An item starts only when the engine needs more work, so its prompts are built lazily. `on_progress` is
/// called as in [`Engine::block_on`], and once more at the end, where it can no longer interrupt.
pub fn run_concurrently<I, T>(
    engine: &Engine,
    items: impl IntoIterator<Item = I>,
    run_item: impl AsyncFn(I) -> Result<T, Error>,
    mut on_progress: impl FnMut() -> ControlFlow<()>,
) -> Result<Vec<T>, Error> {
    let run_item = &run_item;
    let outputs = stream::iter(items.into_iter().enumerate())
        .then(async |indexed_item| {
            engine.wait_for_capacity().await;
            indexed_item
        })
        .map(|(index, item)| async move { run_item(item).await.map(|output| (index, output)) })
        .buffer_unordered(usize::MAX)
        .try_collect::<BTreeMap<_, _>>();
    let result = engine.block_on(outputs, &mut on_progress);
    let _ = on_progress();
    Ok(result??.into_values().collect())
}
