//! Adds TLS to a TDS client that is built without it.
//!
//! TDS negotiates encryption in its PRELOGIN exchange, wraps the TLS handshake in TDS packets, and then runs inside
//! TLS. The client gets one end of a pipe. The tunnel, at the other end, rewrites PRELOGIN to request encryption,
//! performs the handshake, and then only forwards bytes. Nothing but PRELOGIN is ever sent unencrypted.

use std::{io, sync::Arc};

use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, copy_bidirectional, duplex},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

const PRELOGIN: u8 = 0x12;
const HEADER: usize = 8;
const LARGEST_PAYLOAD: usize = 4096 - HEADER;
const ENCRYPT_ON: u8 = 1;
const ENCRYPT_NOT_SUPPORTED: u8 = 2;
const ENCRYPT_REQUIRED: u8 = 3;
pub const PIPE: usize = 64 << 10;

pub struct Tunnel {
    client: DuplexStream,
    tls: TlsStream<DuplexStream>,
    encrypted: DuplexStream,
    server: TcpStream,
}

impl Tunnel {
    /// `config` must be for TLS 1.2, in which the server sends the last message of the handshake.
    pub async fn open(
        mut client: DuplexStream,
        mut server: TcpStream,
        config: Arc<ClientConfig>,
        host: &str,
    ) -> io::Result<Self> {
        let mut request = read_packet(&mut client).await?;
        *encryption(&mut request)? = ENCRYPT_ON;
        server.write_all(&request).await?;
        let mut reply = read_packet(&mut server).await?;
        let offered = std::mem::replace(encryption(&mut reply)?, ENCRYPT_NOT_SUPPORTED);
        if ![ENCRYPT_ON, ENCRYPT_REQUIRED].contains(&offered) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the server offers no encryption"));
        }

        let (inner, mut encrypted) = duplex(PIPE);
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let tls = {
            let (mut from_tls, mut to_tls) = tokio::io::split(&mut encrypted);
            let (mut from_server, mut to_server) = server.split();
            tokio::select! {
                biased;
                tls = TlsConnector::from(config).connect(name, inner) => tls?,
                Err(error) = wrap(&mut from_tls, &mut to_server) => return Err(error),
                Err(error) = unwrap(&mut from_server, &mut to_tls) => return Err(error),
            }
        };
        client.write_all(&reply).await?;
        Ok(Self { client, tls, encrypted, server })
    }

    /// Forwards bytes until either end closes.
    pub async fn run(mut self) {
        let plain = copy_bidirectional(&mut self.client, &mut self.tls);
        let _ = tokio::try_join!(plain, copy_bidirectional(&mut self.encrypted, &mut self.server));
    }
}

async fn wrap(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let mut payload = vec![0; LARGEST_PAYLOAD];
    loop {
        let length = from.read(&mut payload).await?;
        if length == 0 {
            return Ok(());
        }
        let [high, low] = ((length + HEADER) as u16).to_be_bytes();
        to.write_all(&[&[PRELOGIN, 1, high, low, 0, 0, 1, 0], &payload[..length]].concat()).await?;
    }
}

async fn unwrap(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    loop {
        to.write_all(&read_packet(from).await?[HEADER..]).await?;
    }
}

async fn read_packet(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut packet = vec![0; HEADER];
    from.read_exact(&mut packet).await?;
    packet.resize(usize::from(u16::from_be_bytes([packet[2], packet[3]])).max(HEADER), 0);
    from.read_exact(&mut packet[HEADER..]).await?;
    Ok(packet)
}

/// The byte of a PRELOGIN packet that says whether to encrypt. Each option is a token, an offset and a length.
fn encryption(packet: &mut [u8]) -> io::Result<&mut u8> {
    let payload = &mut packet[HEADER..];
    let option = payload.as_chunks::<5>().0.iter().take_while(|option| option[0] != 0xff).find(|option| option[0] == 1);
    let offset = option.map(|option| usize::from(u16::from_be_bytes([option[1], option[2]])));
    offset.and_then(|offset| payload.get_mut(offset)).ok_or_else(|| io::Error::other("the server does not speak TDS"))
}
