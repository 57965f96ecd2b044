//! Dispatches each request, by model id, to the local engine or to a remote model.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;

use super::client::RemoteClient;
use super::model::RemoteModel;
use super::{RemoteError, RemoteModelSpec};
use crate::engine::{
    ClientFuture, ClientStream, Engine, EngineError, EngineStats, GenerateOutput, GenerateRequest,
    GroupClient, ModelClient, ModelId, PrefixGuard, RequestGroup, Sequence, Vocabulary,
};
use crate::tokenizer::Token;

/// The remote models of a team, by model id.
pub struct RemoteModels(BTreeMap<ModelId, Arc<RemoteModel>>);

impl RemoteModels {
    /// Reads the API keys and creates the HTTP clients. Sends no request.
    pub fn new(specs: &[RemoteModelSpec]) -> Result<Self, RemoteError> {
        let models = specs.iter().map(|spec| Ok((spec.model_id, Arc::new(spec.create_model()?))));
        models.collect::<Result<_, _>>().map(Self)
    }
}

/// All models of a team. An id that is not a remote model's belongs to the engine.
pub struct ModelRouter {
    engine: Engine,
    remote_models: BTreeMap<ModelId, Arc<RemoteModel>>,
}

impl ModelRouter {
    /// Makes `engine` admit no request group while a server is at capacity, since its requests would only queue.
    pub fn new(engine: Engine, RemoteModels(remote_models): RemoteModels) -> Self {
        let models: Vec<_> = remote_models.values().cloned().collect();
        engine.set_admission_gate(move || !models.iter().any(|model| model.client().is_at_capacity()));
        Self { engine, remote_models }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Checks that each server responds, uses the configured tokenizer, and accepts `max_sequence_length` tokens.
    pub async fn validate_remote_models(&self, max_sequence_length: usize) -> Result<(), EngineError> {
        try_join_all(self.remote_models.values().map(|model| model.validate_server(max_sequence_length)))
            .await?;
        Ok(())
    }

    /// Opens a group as [`Engine::open_group`] does, with an empty sample cache for each remote model.
    pub async fn open_group(&self, rank: usize, estimated_tokens: usize) -> RoutedGroup {
        let local_group = self.engine.open_group(rank, estimated_tokens).await;
        let remote_clients =
            self.remote_models.iter().map(|(&id, model)| (id, RemoteClient::new(Arc::clone(model))));
        RoutedGroup { local_group, remote_clients: remote_clients.collect() }
    }

    /// Returns `None` for a remote model, whose server manages its own KV cache.
    pub fn pin_prefix(&self, model: ModelId, prefix: &[Token]) -> Option<PrefixGuard> {
        (!self.remote_models.contains_key(&model)).then(|| self.engine.pin_prefix(model, prefix))
    }

    /// Adds each remotely sampled token to the engine's statistics as one row. Remote prefill is not counted.
    pub fn get_stats(&self) -> EngineStats {
        let mut stats = self.engine.get_stats();
        for token_count in self.remote_models.values().map(|model| model.sampled_token_count()) {
            stats.computed_rows = stats.computed_rows.saturating_add(token_count);
            stats.sampled_tokens = stats.sampled_tokens.saturating_add(token_count);
        }
        stats
    }

    /// Removes and returns the pending warnings about failing servers.
    pub fn drain_warnings(&self) -> impl Iterator<Item = String> {
        self.remote_models.values().filter_map(|model| model.client().take_warning())
    }
}

/// A [`RequestGroup`] that also covers the remote models. Its clients share every sampled token.
pub struct RoutedGroup {
    local_group: RequestGroup,
    remote_clients: BTreeMap<ModelId, RemoteClient>,
}

impl RoutedGroup {
    /// See [`RequestGroup::create_client`].
    pub fn create_client(&self, index: usize) -> RoutedClient<'_> {
        RoutedClient {
            local_client: self.local_group.create_client(index),
            remote_clients: &self.remote_clients,
        }
    }

    /// See [`RequestGroup::create_transient_client`].
    pub fn create_transient_client(&self, index: usize) -> RoutedClient<'_> {
        let local_client = self.local_group.create_transient_client(index);
        RoutedClient { local_client, remote_clients: &self.remote_clients }
    }
}

pub struct RoutedClient<'a> {
    local_client: GroupClient,
    remote_clients: &'a BTreeMap<ModelId, RemoteClient>,
}

impl RoutedClient<'_> {
    /// Returns the client of the first remote model in `models`, or the engine's client if all are local.
    fn select_client(&self, models: impl IntoIterator<Item = ModelId>) -> &dyn ModelClient {
        match models.into_iter().find_map(|model| self.remote_clients.get(&model)) {
            Some(remote_client) => remote_client,
            None => &self.local_client,
        }
    }
}

impl ModelClient for RoutedClient<'_> {
    fn get_vocabulary(&self, model: ModelId) -> &dyn Vocabulary {
        self.select_client([model]).get_vocabulary(model)
    }

    fn requires_character_boundary(&self, model: ModelId) -> bool {
        self.select_client([model]).requires_character_boundary(model)
    }

    fn generate<'a>(&'a self, request: GenerateRequest<'a>) -> ClientFuture<'a, GenerateOutput> {
        self.select_client(request.sequences.iter().map(|sequence| sequence.model)).generate(request)
    }

    fn generate_stream<'a>(&'a self, request: GenerateRequest<'a>) -> ClientStream<'a, GenerateOutput> {
        self.select_client(request.sequences.iter().map(|sequence| sequence.model)).generate_stream(request)
    }

    fn compute_logprobs<'a>(
        &'a self,
        sequence: Sequence<'a>,
        tokens: &'a [Token],
        include_stop: bool,
    ) -> ClientFuture<'a, Vec<f32>> {
        self.select_client([sequence.model]).compute_logprobs(sequence, tokens, include_stop)
    }

    fn compute_mean_hidden_state<'a>(
        &'a self,
        sequence: Sequence<'a>,
        tokens: &'a [Token],
    ) -> ClientFuture<'a, Vec<f32>> {
        self.select_client([sequence.model]).compute_mean_hidden_state(sequence, tokens)
    }
}
