//! Reads and writes the messages of PostgreSQL's wire protocol.
//!
//! The length in a message's header is not trusted: the buffer grows only as bytes actually arrive.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::{
    channel::Channel,
    errors::{ErrorResponse, PgError},
};

pub const HEADER: usize = 5;
const READ_SIZE: usize = 256 << 10;
/// PostgreSQL builds each message in a buffer of at most 1 GiB.
const MAX_MESSAGE_BYTES: usize = (1 << 30) + 1024;

/// The tag of a [`Frame`] that holds only the first bytes of a message that is too large to buffer.
pub const OVERSIZED: u8 = 0;
const OVERSIZED_HEAD: usize = 64;

pub struct Frame {
    pub tag: u8,
    pub body: Bytes,
}

pub fn split(channel: Channel) -> (MessageReader, MessageWriter) {
    let (reader, writer) = tokio::io::split(channel);
    (MessageReader::new(reader), MessageWriter(writer))
}

pub struct MessageReader<R = ReadHalf<Channel>> {
    reader: R,
    buffer: BytesMut,
    /// A larger message is returned as [`OVERSIZED`].
    pub size_limit: usize,
    /// How many bytes of an oversized message remain to be discarded.
    to_discard: usize,
}

impl<R: AsyncRead + Unpin> MessageReader<R> {
    fn new(reader: R) -> Self {
        Self { reader, buffer: BytesMut::new(), size_limit: usize::MAX, to_discard: 0 }
    }

    /// Returns the size of the first message in the buffer, once its header has arrived.
    fn pending_size(&self) -> Result<Option<usize>, PgError> {
        let Some(&[_, length @ ..]) = self.buffer.first_chunk::<HEADER>() else { return Ok(None) };
        match u32::from_be_bytes(length) as usize {
            length @ 4..=MAX_MESSAGE_BYTES => Ok(Some(length + 1)),
            length => Err(PgError::protocol(format_args!("a message with an invalid length of {length} bytes"))),
        }
    }

    /// Returns the next complete message in the buffer. Notices are skipped, and an ErrorResponse becomes an `Err`.
    pub fn buffered(&mut self) -> Result<Option<Frame>, PgError> {
        self.discard_oversized();
        while let Some(size) = self.pending_size()? {
            if size > self.size_limit && self.buffer.len() >= OVERSIZED_HEAD {
                let body = Bytes::copy_from_slice(&self.buffer[HEADER..OVERSIZED_HEAD]);
                self.to_discard = size;
                self.discard_oversized();
                return Ok(Some(Frame { tag: OVERSIZED, body }));
            }
            if size > self.buffer.len() {
                break;
            }
            let tag = self.buffer[0];
            self.buffer.advance(HEADER);
            let body = self.buffer.split_to(size - HEADER).freeze();
            if size > 4 * READ_SIZE {
                // Move to a new buffer, so that the large allocation is freed together with its message.
                self.buffer = BytesMut::from(&self.buffer[..]);
            }
            match tag {
                b'E' => return Err(PgError::Server(error_response(&body))),
                b'N' => {}
                _ => return Ok(Some(Frame { tag, body })),
            }
        }
        Ok(None)
    }

    fn discard_oversized(&mut self) {
        let arrived = self.to_discard.min(self.buffer.len());
        self.buffer.advance(arrived);
        self.to_discard -= arrived;
    }

    /// Waits for bytes, then reads as many as are available. This is cancel safe.
    pub async fn fill(&mut self) -> Result<usize, PgError> {
        self.discard_oversized();
        let missing = self.pending_size()?.unwrap_or(0).saturating_sub(self.buffer.len());
        if self.buffer.capacity() - self.buffer.len() < READ_SIZE / 4 {
            self.buffer.reserve(missing.min(self.buffer.len()).max(READ_SIZE));
        }
        let mut total = self.reader.read_buf(&mut self.buffer).await?;
        if total == 0 {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        // TLS yields one record per read, so keep reading. An error here is ignored, because the next call repeats it.
        while total < READ_SIZE
            && self.buffer.len() < self.buffer.capacity()
            && let Some(Ok(more @ 1..)) = self.reader.read_buf(&mut self.buffer).now_or_never()
        {
            total += more;
        }
        Ok(total)
    }

    pub async fn next(&mut self) -> Result<Frame, PgError> {
        loop {
            match self.buffered()? {
                Some(frame) => return Ok(frame),
                None => self.fill().await?,
            };
        }
    }
}

pub struct MessageWriter(WriteHalf<Channel>);

impl MessageWriter {
    pub async fn send(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<(), PgError> {
        let mut message = BytesMut::new();
        encode(&mut message)?;
        self.0.write_all(&message).await?;
        Ok(self.0.flush().await?)
    }
}

impl Frame {
    pub fn unexpected(&self) -> PgError {
        PgError::protocol(format_args!("an unexpected message of type {:?}", char::from(self.tag)))
    }
}

pub fn truncated<E>(_: E) -> PgError {
    PgError::protocol("a truncated message")
}

/// Splits a message into its NUL-terminated strings.
pub fn strings(body: &[u8]) -> impl Iterator<Item = String> {
    body.split(|&byte| byte == 0).map(|text| String::from_utf8_lossy(text).into_owned())
}

pub fn data_row(mut body: Bytes) -> Result<Vec<Option<String>>, PgError> {
    let columns = body.try_get_u16().map_err(truncated)?;
    let column = |_| match usize::try_from(body.try_get_i32().map_err(truncated)?) {
        Err(_null) => Ok(None),
        Ok(length) if length > body.len() => Err(truncated(())),
        Ok(length) => Ok(Some(String::from_utf8_lossy(&body.split_to(length)).into_owned())),
    };
    (0..columns).map(column).collect()
}

fn error_response(body: &[u8]) -> ErrorResponse {
    let field = |kind| strings(body).find_map(|field| field.strip_prefix(kind).map(String::from));
    ErrorResponse {
        code: field('C').unwrap_or_default(),
        message: field('M').unwrap_or_default(),
        detail: field('D'),
        hint: field('H'),
    }
}

#[cfg(test)]
pub mod tests {
    use futures::executor::block_on;
    use proptest::prelude::*;

    use super::*;

    pub fn framed(tag: u8, body: &[u8]) -> Vec<u8> {
        [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
    }

    #[test]
    fn the_buffer_shrinks_after_a_huge_message() {
        let bytes = [framed(b'd', &vec![7; 20 << 20]), framed(b'N', b"skipped"), framed(b'd', b"next")].concat();
        let mut reader = MessageReader::new(&bytes[..]);
        assert_eq!(block_on(reader.next()).unwrap().body.len(), 20 << 20);
        assert_eq!(block_on(reader.next()).unwrap().body, "next");
        assert!(reader.buffer.capacity() <= 2 * READ_SIZE);
        assert!(matches!(block_on(reader.next()), Err(PgError::Unreachable(_))));
    }

    #[test]
    fn a_message_beyond_the_limit_is_never_buffered() {
        let bytes = [framed(b'd', &vec![7; 20 << 20]), framed(b'd', b"next")].concat();
        let mut reader = MessageReader { size_limit: 1 << 20, ..MessageReader::new(&bytes[..]) };
        let head = block_on(reader.next()).unwrap();
        assert_eq!((head.tag, &head.body[..]), (OVERSIZED, &[7; OVERSIZED_HEAD - HEADER][..]));
        assert_eq!(block_on(reader.next()).unwrap().body, "next");
        assert!(reader.buffer.capacity() <= 2 * READ_SIZE);
    }

    #[test]
    fn an_error_response_becomes_a_server_error() {
        let bytes = framed(b'E', b"SERROR\0C55006\0Mslot is active\0\0");
        let Err(PgError::Server(error_response)) = block_on(MessageReader::new(&bytes[..]).next()) else {
            panic!("not refused")
        };
        assert_eq!((error_response.code.as_str(), error_response.message.as_str()), ("55006", "slot is active"));
    }

    proptest! {
        #[test]
        fn garbage_ends_in_an_error_and_takes_little_memory(
            bytes in prop::collection::vec(prop_oneof![Just(0), 0..16u8, any::<u8>()], 0..200),
        ) {
            let mut reader = MessageReader::new(&bytes[..]);
            while let Ok(frame) = block_on(reader.next()) {
                let _ = data_row(frame.body);
            }
            prop_assert!(reader.buffer.capacity() <= 2 * READ_SIZE);
        }
    }
}
