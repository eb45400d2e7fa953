//! The framing of the wire protocol. A length is the server's claim, so memory grows only as bytes arrive.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::{
    channel::Channel,
    explain::{Failure, Refusal},
};

pub const HEADER: usize = 5;
const READ_SIZE: usize = 256 << 10;
/// PostgreSQL builds each message in a buffer of at most 1 GiB.
const LONGEST_MESSAGE: usize = (1 << 30) + 1024;

/// The tag of a [`Frame`] that holds only the beginning of a message, because that is too large to buffer.
pub const OVERSIZED: u8 = 0;
const OVERSIZED_HEAD: usize = 64;

pub struct Frame {
    pub tag: u8,
    pub body: Bytes,
}

pub fn split(channel: Channel) -> (Inbox, Outbox) {
    let (reader, writer) = tokio::io::split(channel);
    (Inbox::new(reader), Outbox(writer))
}

pub struct Inbox<R = ReadHalf<Channel>> {
    reader: R,
    buffer: BytesMut,
    /// A larger message is given as [`OVERSIZED`].
    pub size_limit: usize,
    /// The bytes of such a message that are yet to be thrown away.
    unwanted: usize,
}

impl<R: AsyncRead + Unpin> Inbox<R> {
    fn new(reader: R) -> Self {
        Self { reader, buffer: BytesMut::new(), size_limit: usize::MAX, unwanted: 0 }
    }

    /// The size of the first message in the buffer, once its header is there.
    fn pending_size(&self) -> Result<Option<usize>, Failure> {
        let Some(&[_, length @ ..]) = self.buffer.first_chunk::<HEADER>() else { return Ok(None) };
        match u32::from_be_bytes(length) as usize {
            length @ 4..=LONGEST_MESSAGE => Ok(Some(length + 1)),
            length => Err(Failure::garbled(format_args!("a message that claims {length} bytes"))),
        }
    }

    /// The next whole message that has arrived. Notices are dropped, and the server's errors are ours.
    pub fn buffered(&mut self) -> Result<Option<Frame>, Failure> {
        self.discard_unwanted();
        while let Some(size) = self.pending_size()? {
            if size > self.size_limit && self.buffer.len() >= OVERSIZED_HEAD {
                let body = Bytes::copy_from_slice(&self.buffer[HEADER..OVERSIZED_HEAD]);
                self.unwanted = size;
                self.discard_unwanted();
                return Ok(Some(Frame { tag: OVERSIZED, body }));
            }
            if size > self.buffer.len() {
                break;
            }
            let tag = self.buffer[0];
            self.buffer.advance(HEADER);
            let body = self.buffer.split_to(size - HEADER).freeze();
            if size > 4 * READ_SIZE {
                // The large allocation now goes with its message.
                self.buffer = BytesMut::from(&self.buffer[..]);
            }
            match tag {
                b'E' => return Err(Failure::Refused(refusal(&body))),
                b'N' => {}
                _ => return Ok(Some(Frame { tag, body })),
            }
        }
        Ok(None)
    }

    fn discard_unwanted(&mut self) {
        let arrived = self.unwanted.min(self.buffer.len());
        self.buffer.advance(arrived);
        self.unwanted -= arrived;
    }

    /// Waits for bytes, and takes as many as are there. Safe to cancel.
    pub async fn fill(&mut self) -> Result<usize, Failure> {
        self.discard_unwanted();
        let missing = self.pending_size()?.unwrap_or(0).saturating_sub(self.buffer.len());
        if self.buffer.capacity() - self.buffer.len() < READ_SIZE / 4 {
            self.buffer.reserve(missing.min(self.buffer.len()).max(READ_SIZE));
        }
        let mut total = self.reader.read_buf(&mut self.buffer).await?;
        if total == 0 {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        // TLS yields a record at a time. A failure here shows again at the next call.
        while total < READ_SIZE
            && self.buffer.len() < self.buffer.capacity()
            && let Some(Ok(more @ 1..)) = self.reader.read_buf(&mut self.buffer).now_or_never()
        {
            total += more;
        }
        Ok(total)
    }

    pub async fn next(&mut self) -> Result<Frame, Failure> {
        loop {
            match self.buffered()? {
                Some(frame) => return Ok(frame),
                None => self.fill().await?,
            };
        }
    }
}

pub struct Outbox(WriteHalf<Channel>);

impl Outbox {
    pub async fn send(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<(), Failure> {
        let mut message = BytesMut::new();
        encode(&mut message)?;
        self.0.write_all(&message).await?;
        Ok(self.0.flush().await?)
    }
}

impl Frame {
    pub fn unexpected(&self) -> Failure {
        Failure::garbled(format_args!("an unexpected message of type {:?}", char::from(self.tag)))
    }
}

pub fn cut_short<E>(_: E) -> Failure {
    Failure::garbled("a message that is cut short")
}

/// The zero-terminated strings in a message.
pub fn strings(body: &[u8]) -> impl Iterator<Item = String> {
    body.split(|&byte| byte == 0).map(|text| String::from_utf8_lossy(text).into_owned())
}

pub fn data_row(mut body: Bytes) -> Result<Vec<Option<String>>, Failure> {
    let columns = body.try_get_u16().map_err(cut_short)?;
    let column = |_| match usize::try_from(body.try_get_i32().map_err(cut_short)?) {
        Err(_null) => Ok(None),
        Ok(length) if length > body.len() => Err(cut_short(())),
        Ok(length) => Ok(Some(String::from_utf8_lossy(&body.split_to(length)).into_owned())),
    };
    (0..columns).map(column).collect()
}

fn refusal(body: &[u8]) -> Refusal {
    let field = |kind| strings(body).find_map(|field| field.strip_prefix(kind).map(String::from));
    Refusal {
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
        let mut inbox = Inbox::new(&bytes[..]);
        assert_eq!(block_on(inbox.next()).unwrap().body.len(), 20 << 20);
        assert_eq!(block_on(inbox.next()).unwrap().body, "next");
        assert!(inbox.buffer.capacity() <= 2 * READ_SIZE);
        assert!(matches!(block_on(inbox.next()), Err(Failure::Lost(_))));
    }

    #[test]
    fn a_message_beyond_the_limit_is_never_buffered() {
        let bytes = [framed(b'd', &vec![7; 20 << 20]), framed(b'd', b"next")].concat();
        let mut inbox = Inbox { size_limit: 1 << 20, ..Inbox::new(&bytes[..]) };
        let head = block_on(inbox.next()).unwrap();
        assert_eq!((head.tag, &head.body[..]), (OVERSIZED, &[7; OVERSIZED_HEAD - HEADER][..]));
        assert_eq!(block_on(inbox.next()).unwrap().body, "next");
        assert!(inbox.buffer.capacity() <= 2 * READ_SIZE);
    }

    #[test]
    fn an_error_message_becomes_a_refusal() {
        let bytes = framed(b'E', b"SERROR\0C55006\0Mslot is active\0\0");
        let Err(Failure::Refused(refusal)) = block_on(Inbox::new(&bytes[..]).next()) else { panic!("not refused") };
        assert_eq!((refusal.code.as_str(), refusal.message.as_str()), ("55006", "slot is active"));
    }

    proptest! {
        #[test]
        fn garbage_ends_in_an_error_and_takes_little_memory(
            bytes in prop::collection::vec(prop_oneof![Just(0), 0..16u8, any::<u8>()], 0..200),
        ) {
            let mut inbox = Inbox::new(&bytes[..]);
            while let Ok(frame) = block_on(inbox.next()) {
                let _ = data_row(frame.body);
            }
            prop_assert!(inbox.buffer.capacity() <= 2 * READ_SIZE);
        }
    }
}
