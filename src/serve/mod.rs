//! An OpenAI-compatible HTTP server over [`Lab::stream_chat`], with each protocol as a model.

mod access;
mod completion;
mod connection;
mod error;
mod metrics;
mod request;
mod response;
mod routes;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use self::access::AccessPolicy;
use self::routes::ServerState;
use crate::api::Lab;
use crate::config::Grid;
use crate::error::Error;
use crate::eval::Observer;

/// The threads that parse and tokenize requests. Further requests wait, so they cannot displace the engine.
const PREPARATION_THREAD_COUNT: usize = 4;
/// The connections accepted beyond `max_requests`, for health checks, idle clients and 429 responses. Each
/// connection buffers at most one body before admission, so the connection limit bounds that memory.
const SPARE_CONNECTION_COUNT: usize = 256;
const MAX_REQUEST_LIMIT: usize = 1 << 16;
const MAX_CLIENT_TIMEOUT: Duration = Duration::from_secs(86_400);

/// The address, the limits and the defaults of an [`HttpServer`]. It has no `Debug`, which would print the key.
#[derive(Clone)]
#[non_exhaustive]
pub struct HttpOptions {
    /// Port 0 selects a free port.
    pub address: SocketAddr,
    /// The bearer token that clients must send. It is required unless `address` is a loopback address.
    pub api_key: Option<String>,
    /// The host names, besides the loopback ones, that `Host` and `Origin` headers may contain.
    pub allowed_hosts: Vec<String>,
    /// The maximum number of running and queued requests.
    pub max_requests: usize,
    /// How long a client may take to send its headers or its body, or may leave a response unread.
    pub client_timeout: Duration,
    /// The defaults of each request's grid. Its `protocols` are the models; if empty, those are all built-in
    /// protocols that the team can run.
    pub grid: Grid,
    /// Whether a request without a seed gets a random one, rather than that of the lab's settings.
    pub randomizes_seed: bool,
}

impl Default for HttpOptions {
    fn default() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, 8000).into(),
            api_key: None,
            allowed_hosts: Vec::new(),
            max_requests: 256,
            client_timeout: Duration::from_secs(30),
            grid: Grid::default(),
            randomizes_seed: true,
        }
    }
}

/// A listening socket whose connections wait until [`HttpServer::run`].
pub struct HttpServer {
    listener: TcpListener,
    access: AccessPolicy,
    options: HttpOptions,
}

impl HttpServer {
    /// Validates `options` and binds the address. Call it before the models load, so that errors are immediate.
    pub fn bind(mut options: HttpOptions) -> Result<Self, Error> {
        Error::ensure((1..=MAX_REQUEST_LIMIT).contains(&options.max_requests), || {
            format!("`max_requests` must be from 1 to {MAX_REQUEST_LIMIT}, got {}", options.max_requests)
        })?;
        Error::ensure(
            !options.client_timeout.is_zero() && options.client_timeout <= MAX_CLIENT_TIMEOUT,
            || {
                format!(
                    "`client_timeout` must be above 0 and at most {MAX_CLIENT_TIMEOUT:?}, got {:?}",
                    options.client_timeout
                )
            },
        )?;
        let access = AccessPolicy::new(&options)?;
        let bound =
            TcpListener::bind(options.address).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) = bound.map_err(|cause| {
            Error::Settings(format!("cannot listen on {}: {cause}; change `host` or `port`", options.address))
        })?;
        options.address = address;
        Ok(Self { listener, access, options })
    }

    /// The bound address, with the selected port.
    pub fn address(&self) -> SocketAddr {
        self.options.address
    }

    /// Loads the models and serves requests on this thread. `shutdown` is first polled, in a tokio runtime, when the
    /// server is ready. Once it completes, the server accepts no connection, finishes the requests in progress
    /// and returns. `observer` receives the warnings of the start-up.
    pub fn run(
        self,
        lab: Lab,
        observer: &dyn Observer,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let Self { listener, access, options } = self;
        let protocols = request::list_served_protocols(&lab, &options.grid, observer)?;
        let client_timeout = options.client_timeout;
        let max_connections = options.max_requests + SPARE_CONNECTION_COUNT;
        let router = routes::build_router(Arc::new(ServerState::new(lab, access, options, protocols)));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(PREPARATION_THREAD_COUNT)
            .enable_all()
            .build()?;
        let server =
            connection::serve_connections(listener, router, client_timeout, max_connections, shutdown);
        Ok(runtime.block_on(server)?)
    }
}
