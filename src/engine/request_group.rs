//! Request groups, their clients, and the guards that keep sequences referenced in the KV cache.

use std::sync::Arc;

use futures::{StreamExt, future, stream};

use super::admission::Priority;
use super::request_state::PrefixHandle;
use super::scheduler::Retention;
use super::{
    ClientFuture, ClientStream, Engine, GenerateOutput, GenerateRequest, ModelClient, ModelId, OutputMode,
    Sequence, Vocabulary,
};
use crate::backend::PAGE_TOKENS;
use crate::tokenizer::Token;

/// Requests that are admitted together. Their sequences stay referenced until the group and all its clients
/// have been dropped.
#[derive(Clone)]
pub struct RequestGroup(Arc<GroupGuard>);

/// Closes a group on drop.
struct GroupGuard {
    engine: Engine,
    priority: Priority,
}

/// The scheduling attributes that a request inherits from its client.
#[derive(Clone, Copy, Debug)]
pub struct RequestOwner {
    pub(super) priority: Priority,
    pub(super) retention: Retention,
}

/// A [`ModelClient`] for the local models, whose requests belong to one group.
#[derive(Clone)]
pub struct GroupClient {
    group: RequestGroup,
    owner: RequestOwner,
}

/// Keeps a prefix referenced across groups, so that it is prefilled once unless it is evicted.
pub struct PrefixGuard {
    engine: Engine,
    /// `None` if the engine had stopped.
    prefix: Option<PrefixHandle>,
}

// On a stopped engine these methods return at once, and the caller's next request reports the failure.
impl Engine {
    /// Waits for the admission of a group that will cache about `estimated_tokens` tokens. Groups with a
    /// lower `rank` are admitted first, scheduled first and evicted last; ties go to the older group.
    pub async fn open_group(&self, rank: usize, estimated_tokens: usize) -> RequestGroup {
        let estimated_pages = estimated_tokens.div_ceil(PAGE_TOKENS);
        let opened =
            self.get_shared_state().update_scheduler(|scheduler| scheduler.open_group(rank, estimated_pages));
        let (priority, on_admitted) = opened.ok().unzip();
        // Created before waiting, so that cancellation removes the group from the queue.
        let guard = GroupGuard { engine: self.clone(), priority: priority.unwrap_or_default() };
        future::OptionFuture::from(on_admitted).await;
        RequestGroup(Arc::new(guard))
    }

    /// Waits until the batch needs more rows and no group is queued, so that callers can create work lazily.
    pub async fn wait_for_capacity(&self) {
        let on_capacity =
            self.get_shared_state().update_scheduler(|scheduler| scheduler.admission.add_capacity_waiter());
        future::OptionFuture::from(on_capacity.ok()).await;
    }

    pub fn pin_prefix(&self, model: ModelId, tokens: &[Token]) -> PrefixGuard {
        let prefix =
            self.get_shared_state().update_scheduler(|scheduler| scheduler.pin_prefix(model, tokens));
        PrefixGuard { engine: self.clone(), prefix: prefix.ok() }
    }
}

impl RequestGroup {
    /// A lower `index` has a higher priority. When pages run out, clients therefore finish one after another
    /// instead of evicting each other at every turn.
    pub fn create_client(&self, index: usize) -> GroupClient {
        self.create_client_with_retention(index, Retention::Group)
    }

    /// A client for sequences that no later request extends: each is released when its request ends.
    pub fn create_transient_client(&self, index: usize) -> GroupClient {
        self.create_client_with_retention(index, Retention::Request)
    }

    fn create_client_with_retention(&self, index: usize, retention: Retention) -> GroupClient {
        let owner = RequestOwner { priority: self.0.priority.with_client_index(index), retention };
        GroupClient { group: self.clone(), owner }
    }
}

impl GroupClient {
    /// The argument for [`Engine::submit_request`].
    pub fn owner(&self) -> RequestOwner {
        self.owner
    }

    fn get_engine(&self) -> &Engine {
        &self.group.0.engine
    }
}

impl ModelClient for GroupClient {
    fn get_vocabulary(&self, model: ModelId) -> &dyn Vocabulary {
        &*self.get_engine().get_models()[model].tokenizer
    }

    fn generate<'a>(&'a self, request: GenerateRequest<'a>) -> ClientFuture<'a, GenerateOutput> {
        Box::pin(async move {
            self.get_engine().submit_request(self.owner(), request, OutputMode::Final)?.receive_final().await
        })
    }

    fn generate_stream<'a>(&'a self, request: GenerateRequest<'a>) -> ClientStream<'a, GenerateOutput> {
        match self.get_engine().submit_request(self.owner(), request, OutputMode::Incremental) {
            Ok(responses) => responses.boxed_local(),
            Err(error) => stream::iter([Err(error)]).boxed_local(),
        }
    }

    fn compute_logprobs<'a>(
        &'a self,
        sequence: Sequence<'a>,
        tokens: &'a [Token],
        include_stop: bool,
    ) -> ClientFuture<'a, Vec<f32>> {
        Box::pin(async move {
            self.get_engine()
                .submit_logprobs(self.owner(), sequence, tokens, include_stop)?
                .receive_final()
                .await
        })
    }

    fn compute_mean_hidden_state<'a>(
        &'a self,
        sequence: Sequence<'a>,
        tokens: &'a [Token],
    ) -> ClientFuture<'a, Vec<f32>> {
        Box::pin(async move {
            self.get_engine().submit_hidden_state(self.owner(), sequence, tokens)?.receive_final().await
        })
    }
}

impl Drop for GroupGuard {
    fn drop(&mut self) {
        // A stopped engine has already dropped all groups.
        let _ =
            self.engine.get_shared_state().update_scheduler(|scheduler| scheduler.close_group(self.priority));
    }
}

impl Drop for PrefixGuard {
    fn drop(&mut self) {
        if let Some(prefix) = self.prefix {
            // A stopped engine has already dropped all prefixes.
            let _ =
                self.engine.get_shared_state().update_scheduler(|scheduler| scheduler.unpin_prefix(prefix));
        }
    }
}
