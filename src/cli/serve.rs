//! `rrmaj serve`.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::chat_args::ChatArgs;
use super::eval_args::parse_protocol;
use super::interrupt;
use super::terminal::{WarningPrinter, print_diagnostic};
use crate::config::Protocol;
use crate::error::Error;
use crate::serve::{HttpOptions, HttpServer};

/// The key is never a flag, because other users can read a process's arguments.
const API_KEY_VARIABLE: &str = "RRMAJ_API_KEY";
const INTERRUPT_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct ServeArgs {
    /// The IP address to listen on; any but a loopback address requires an API key
    #[arg(long, value_name = "IP", default_value_t = HttpOptions::default().address.ip(), value_parser = parse_host)]
    host: IpAddr,
    /// The port; 0 selects a free one
    #[arg(long, value_name = "N", default_value_t = HttpOptions::default().address.port())]
    port: u16,
    /// A file with the API key that clients must send [default: the key in RRMAJ_API_KEY, if set]
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Host names to accept in Host and Origin headers, besides the loopback ones
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// The limit on running and queued requests; further ones get status 429
    #[arg(long, value_name = "N", default_value_t = HttpOptions::default().max_requests)]
    max_requests: usize,
    /// How long a client may take to send its headers or body, or may leave a response unread
    #[arg(long, value_name = "SECONDS", default_value_t = HttpOptions::default().client_timeout.as_secs())]
    client_timeout: u64,
    /// The protocols to serve as models, with their settings [default: all that the team can run]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_protocol)]
    protocol: Vec<Protocol>,
    /// The default M, the trajectories per vote; only 1 streams live [default: the number of agents]
    #[arg(short = 'M', long, value_name = "M")]
    trajectories: Option<usize>,
    /// The seed of a request that has none [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    chat: ChatArgs,
}

impl ServeArgs {
    pub fn run(self) -> Result<(), Error> {
        let api_key = match &self.api_key_file {
            Some(path) => Some(Error::read_config_file(path)?),
            None => std::env::var_os(API_KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned()),
        };
        let server = HttpServer::bind(HttpOptions {
            address: (self.host, self.port).into(),
            api_key: api_key.map(|key| key.trim().to_owned()),
            allowed_hosts: self.allow_host,
            max_requests: self.max_requests,
            client_timeout: Duration::from_secs(self.client_timeout),
            grid: self.chat.build_grid().with_protocols(self.protocol).with_trajectories(self.trajectories),
            randomizes_seed: self.seed.is_none(),
        })?;
        let base_url = format!("http://{}/v1", server.address());
        server.run(self.chat.create_lab(self.seed)?, &WarningPrinter, async {
            // The handlers are installed before the message, after which a supervisor may send a signal.
            let termination = listen_for_sigterm();
            interrupt::start_polling();
            print_diagnostic("listening", &base_url);
            tokio::select! {
                () = termination => {}
                () = wait_for_interrupt() => {}
            }
            print_diagnostic("stopping", "finishing the requests in progress");
        })
    }
}

fn parse_host(text: &str) -> Result<IpAddr, std::net::AddrParseError> {
    if text == "localhost" { Ok(Ipv4Addr::LOCALHOST.into()) } else { text.parse() }
}

/// Installs the handler at once. If that fails, the signal's default action remains.
#[cfg_attr(not(unix), expect(clippy::manual_async_fn))]
fn listen_for_sigterm() -> impl Future<Output = ()> {
    #[cfg(unix)]
    let listener = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate());
    async move {
        #[cfg(unix)]
        if let Ok(mut listener) = listener {
            listener.recv().await;
            return;
        }
        std::future::pending().await
    }
}

async fn wait_for_interrupt() {
    while !interrupt::is_requested() {
        tokio::time::sleep(INTERRUPT_POLL_INTERVAL).await;
    }
}
