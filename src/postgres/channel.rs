//! A socket to the server, with TLS where that was agreed. SQL sessions and replication both run over it.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::{TcpStream, UnixStream},
};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};
use tokio_rustls::TlsConnector;

use super::{
    explain::Failure,
    settings::{Address, Settings},
    tls,
    watchdog::Pulse,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Encryption {
    Off,
    IfOffered,
    Required,
}

pub trait Transport: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Transport for T {}

pub struct Channel {
    transport: Box<dyn Transport>,
    pub encrypted: bool,
    /// The hash of the server's certificate, which ties a SCRAM exchange to this channel.
    pub binding: Option<Vec<u8>>,
    pub pulse: Arc<Pulse>,
}

impl Channel {
    pub async fn open(
        address: &Address,
        encryption: Encryption,
        settings: &Settings,
        tls: &TlsConnector,
    ) -> Result<Self, Failure> {
        let (name, mut socket) = match address {
            Address::Unix(path) => return Ok(Self::plain(UnixStream::connect(path).await?)),
            Address::Tcp { name, host, port } => (name, TcpStream::connect((host.as_str(), *port)).await?),
        };
        tune(&socket, settings)?;
        if encryption == Encryption::Off {
            return Ok(Self::plain(socket));
        }
        if !settings.direct_tls && !offers_tls(&mut socket).await? {
            return match encryption {
                Encryption::Required => Err(Failure::Tls("the server does not offer TLS".into())),
                _ => Ok(Self::plain(socket)),
            };
        }
        let name = ServerName::try_from(name.clone()).map_err(|error| Failure::Tls(error.to_string()))?;
        let stream = tls.connect(name, socket).await?;
        let binding = stream.get_ref().1.peer_certificates().and_then(|chain| tls::end_point(chain.first()?));
        Ok(Self { encrypted: true, binding, ..Self::plain(stream) })
    }

    pub fn plain(transport: impl Transport + 'static) -> Self {
        Self { transport: Box::new(transport), encrypted: false, binding: None, pulse: Pulse::new() }
    }
}

fn tune(socket: &TcpStream, settings: &Settings) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let socket = SockRef::from(socket);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(settings.tcp_user_timeout))?;
    settings.keepalive.map_or(Ok(()), |probes| {
        let keepalive = TcpKeepalive::new().with_time(probes.idle).with_interval(probes.interval);
        socket.set_tcp_keepalive(&keepalive.with_retries(probes.count))
    })
}

/// Reads one byte and no more: whatever came with it was not encrypted, and must not pass for part of the session.
async fn offers_tls(socket: &mut TcpStream) -> Result<bool, Failure> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        _ => Err(Failure::garbled("an answer to the request for TLS that is neither yes nor no")),
    }
}

/// Hands tokio-postgres a channel on which TLS is already settled.
pub struct Settled;

impl TlsConnect<Channel> for Settled {
    type Stream = Channel;
    type Error = Infallible;
    type Future = Ready<Result<Channel, Infallible>>;

    fn connect(self, channel: Channel) -> Self::Future {
        ready(Ok(channel))
    }
}

impl TlsStream for Channel {
    fn channel_binding(&self) -> ChannelBinding {
        self.binding.clone().map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Channel {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        std::task::ready!(self.pulse.poll_admit(cx))?;
        let before = into.filled().len();
        let read = Pin::new(&mut self.transport).poll_read(cx, into)?;
        match read {
            Poll::Ready(()) => self.pulse.received(&into.filled()[before..]),
            Poll::Pending => self.pulse.wait(cx.waker())?,
        }
        read.map(Ok)
    }
}

impl AsyncWrite for Channel {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.transport).poll_write(cx, bytes).map_ok(|count| {
            self.pulse.sent(&bytes[..count]);
            count
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_shutdown(cx)
    }
}
