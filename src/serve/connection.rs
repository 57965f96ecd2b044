//! Accepts HTTP/1.1 connections. `axum::serve` has no timeouts, so a stalled client would keep its connection, and
//! would block a shutdown, indefinitely.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Sleep, sleep};

/// Bounds the request headers, and the response bytes that are buffered for a connection.
const MAX_BUFFER_BYTES: usize = 64 << 10;
/// The maximum duration of a lingering close.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

/// Serves `router` until `shutdown` completes, and then until every request in progress has been answered.
/// Connections beyond `max_connections` wait in the listen backlog.
pub async fn serve_connections(
    listener: std::net::TcpListener,
    router: Router,
    client_timeout: Duration,
    max_connections: usize,
    shutdown: impl Future<Output = ()>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (mut listener, mut shutdown) = (TcpListener::from_std(listener)?, pin!(shutdown));
    // Each connection has a receiver.
    let drain_sender = watch::Sender::new(());
    let connection_permits = Arc::new(Semaphore::new(max_connections));
    loop {
        let accept = async {
            let permit = Arc::clone(&connection_permits).acquire_owned().await;
            // This method retries after an error, such as the limit on open files.
            let (stream, _) = Listener::accept(&mut listener).await;
            (stream, permit.expect("the semaphore is never closed"))
        };
        let (stream, permit) = tokio::select! {
            biased;
            () = &mut shutdown => break,
            accepted = accept => accepted,
        };
        let connection = serve_connection(stream, router.clone(), client_timeout, drain_sender.subscribe());
        tokio::spawn(async move {
            connection.await;
            drop(permit);
        });
    }
    drop(listener);
    drain_sender.send_replace(());
    drain_sender.closed().await;
    Ok(())
}

/// An error concerns only this client, so it is ignored. It drops the handler, which cancels the generation.
async fn serve_connection(
    stream: TcpStream,
    router: Router,
    timeout: Duration,
    mut drain: watch::Receiver<()>,
) {
    // Otherwise Nagle's algorithm delays small chunks.
    let _ = stream.set_nodelay(true);
    let stream = TokioIo::new(ClientStream::new(stream, timeout));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(timeout)
            .max_buf_size(MAX_BUFFER_BYTES)
            .serve_connection(stream, TowerToHyperService::new(router))
    );
    tokio::select! {
        biased;
        _ = &mut connection => return,
        _ = drain.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

/// A stream whose writes fail after they have been blocked for `timeout`, and which lingers when it is closed.
struct ClientStream<S> {
    stream: S,
    timeout: Duration,
    /// Runs while a write is blocked.
    timer: Option<Pin<Box<Sleep>>>,
    /// Runs once the write side is shut down.
    linger_timer: Option<Pin<Box<Sleep>>>,
}

impl<S> ClientStream<S> {
    fn new(stream: S, timeout: Duration) -> Self {
        Self { stream, timeout, timer: None, linger_timer: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ClientStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for ClientStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, timeout, timer, .. } = &mut *self;
        let result = Pin::new(stream).poll_write(context, bytes);
        if result.is_ready() {
            *timer = None;
            return result;
        }
        ready!(timer.get_or_insert_with(|| Box::pin(sleep(*timeout))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    /// Discards input until the client closes too. Unread input would reset the connection, so a client that is still
    /// sending a rejected body would lose the response.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let Self { stream, linger_timer, .. } = &mut *self;
        if linger_timer.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        let timer = linger_timer.get_or_insert_with(|| Box::pin(sleep(LINGER_TIMEOUT)));
        let mut bytes = [0; 1 << 14];
        while timer.as_mut().poll(context).is_pending() {
            let mut buffer = ReadBuf::new(&mut bytes);
            ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer))?;
            if buffer.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[tokio::test]
    async fn write_to_peer_that_never_reads_times_out() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut stream = ClientStream::new(stream, Duration::from_millis(20));
        let error = loop {
            let write =
                std::future::poll_fn(|context| Pin::new(&mut stream).poll_write(context, &[0; 1 << 16]));
            if let Err(error) = write.await {
                break error;
            }
        };
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }

    #[tokio::test]
    async fn connection_above_limit_is_served_after_another_closes() {
        let timeout = Duration::from_secs(300);
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let client = tokio::task::spawn_blocking(move || {
            let idle_stream = std::net::TcpStream::connect(address).unwrap();
            let mut queued_stream = std::net::TcpStream::connect(address).unwrap();
            queued_stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
            queued_stream.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
            assert!(queued_stream.read(&mut [0]).is_err());
            drop(idle_stream);
            queued_stream.set_read_timeout(Some(timeout)).unwrap();
            let mut status_line = [0; 12];
            queued_stream.read_exact(&mut status_line).unwrap();
            assert!(status_line.ends_with(b" 404"));
        });
        let shutdown = async { client.await.unwrap() };
        serve_connections(listener, Router::new(), timeout, 1, shutdown).await.unwrap();
    }
}
