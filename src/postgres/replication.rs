//! The replication connection, which tokio-postgres does not have.

use bytes::{Buf, BufMut, Bytes};
use postgres_protocol::message::frontend;

use super::{
    Side, SqlContext,
    channel::Channel,
    explain::Failure,
    login::Login,
    pinned::Backend,
    settings::Settings,
    wire::{self, Frame, Inbox, Outbox, cut_short},
};
use crate::model::{Error, Position, Reason, Result, large_rows};

/// From 1970 to 2000, where PostgreSQL's clock starts.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

type Rows = Vec<Vec<Option<String>>>;

/// Dropping it closes the socket, which ends its temporary slots and its exported snapshot.
pub struct Replication {
    inbox: Inbox,
    outbox: Outbox,
    pid: i32,
}

impl Replication {
    pub(super) async fn open(
        mut channel: Channel,
        settings: &Settings,
        application_name: &str,
    ) -> Result<(Self, Backend), Failure> {
        let binding = channel.binding.take();
        let (mut inbox, mut outbox) = wire::split(channel);
        let greeting =
            Login { inbox: &mut inbox, outbox: &mut outbox, settings, binding }.run(application_name).await?;
        let mut replication = Self { inbox, outbox, pid: 0 };
        let rows = replication.rows(&greeting.pinning_query(Side::Source)?).await?;
        let column = |index: usize| rows.first()?.get(index)?.as_deref();
        let backend = Backend::from_row(column(0), column(1))?;
        replication.pid = backend.pid;
        Ok((replication, backend))
    }

    /// The walsender's process id.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Runs a replication command or SQL. The connection outlives an error that the server sends.
    pub async fn query(&mut self, command: &str) -> Result<Rows> {
        let verb = command.split_whitespace().next().unwrap_or_default();
        self.rows(command).await.context(Side::Source, &format!("run {verb}"))
    }

    async fn rows(&mut self, command: &str) -> Result<Rows, Failure> {
        self.outbox.send(|out| frontend::query(command, out)).await?;
        let (mut rows, mut refused) = (Vec::new(), None);
        loop {
            match self.inbox.next().await {
                Ok(Frame { tag: b'D', body }) => rows.push(wire::data_row(body)?),
                Ok(Frame { tag: b'T' | b'C' | b'I' | b'S', .. }) => {}
                Ok(Frame { tag: b'Z', .. }) => return refused.map_or(Ok(rows), Err),
                Ok(frame) => return Err(frame.unexpected()),
                Err(failure @ Failure::Refused(_)) if refused.is_none() => refused = Some(failure),
                Err(failure) => return Err(refused.unwrap_or(failure)),
            }
        }
    }

    /// Sends `START_REPLICATION …` and waits until the server streams.
    pub async fn start(mut self, command: &str) -> Result<(WalReader, WalWriter)> {
        self.enter_stream(command).await.context(Side::Source, "start replication")?;
        self.inbox.size_limit = large_rows::row_limit();
        Ok((WalReader(self.inbox), WalWriter(self.outbox)))
    }

    async fn enter_stream(&mut self, command: &str) -> Result<(), Failure> {
        self.outbox.send(|out| frontend::query(command, out)).await?;
        loop {
            match self.inbox.next().await? {
                Frame { tag: b'W', .. } => return Ok(()),
                Frame { tag: b'S', .. } => {}
                frame => return Err(frame.unexpected()),
            }
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum WalMessage {
    /// One message of the output plug-in.
    Data(Bytes),
    /// The first bytes of one that is too large to hold.
    Oversized(Bytes),
    /// The server has sent every commit before `end`.
    Keepalive { end: Position, reply: bool },
}

impl WalMessage {
    fn parse(mut body: Bytes) -> Result<Self, Failure> {
        const POSITIONS_AND_CLOCK: usize = 24;
        match body.try_get_u8().map_err(cut_short)? {
            b'w' if body.len() >= POSITIONS_AND_CLOCK => {
                body.advance(POSITIONS_AND_CLOCK);
                Ok(Self::Data(body))
            }
            b'k' if body.len() == 17 => {
                let (end, _clock, reply) = (body.get_u64(), body.get_i64(), body.get_u8());
                Ok(Self::Keepalive { end: Position(end), reply: reply != 0 })
            }
            _ => Err(Failure::garbled("a malformed replication message")),
        }
    }
}

pub struct WalReader(Inbox);

impl WalReader {
    /// The next whole message that has arrived, without a copy. `InvalidValue` says that the server cannot send a row.
    pub fn buffered(&mut self) -> Result<Option<WalMessage>> {
        let next = self.next_buffered();
        let is_about_a_row = matches!(&next, Err(Failure::Refused(refusal)) if refusal.is_about_data());
        next.context(Side::Source, "read changes").map_err(|error| match error.reason {
            Reason::StatementFailed if is_about_a_row => Error { reason: Reason::InvalidValue, ..error },
            _ => error,
        })
    }

    fn next_buffered(&mut self) -> Result<Option<WalMessage>, Failure> {
        while let Some(frame) = self.0.buffered()? {
            match frame.tag {
                b'd' => return WalMessage::parse(frame.body).map(Some),
                wire::OVERSIZED => match WalMessage::parse(frame.body)? {
                    WalMessage::Data(head) => return Ok(Some(WalMessage::Oversized(head))),
                    _ => return Err(Failure::garbled("a malformed replication message")),
                },
                b'S' => {}
                b'c' | b'C' => return Err(Failure::Lost("the server ended the stream".into())),
                _ => return Err(frame.unexpected()),
            }
        }
        Ok(None)
    }

    /// Waits for more bytes, and says how many came. Safe to cancel.
    pub async fn fill(&mut self) -> Result<usize> {
        self.0.fill().await.context(Side::Source, "read changes")
    }
}

pub struct WalWriter(Outbox);

impl WalWriter {
    /// Says how far the stream is durable, and asks for a keepalive. The server forgets everything before `flushed`.
    pub async fn report(&mut self, written: Position, flushed: Option<Position>) -> Result<()> {
        let (mut update, flushed) = (vec![b'r'], flushed.unwrap_or_default());
        let applied = flushed;
        for position in [written, flushed, applied] {
            update.put_u64(position.0);
        }
        update.put_i64(chrono::Utc::now().timestamp_micros() - EPOCH_MICROS);
        update.put_u8(true.into());
        let sent = self.0.send(|out| frontend::CopyData::new(&update[..]).map(|message| message.write(out))).await;
        sent.context(Side::Source, "confirm the slot's position")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_read_whole_or_not_at_all() {
        let keepalive = Bytes::from([&b"k"[..], &7u64.to_be_bytes(), &[0; 8], &[1]].concat());
        let data = Bytes::from([&b"w"[..], &[0; 24], b"B"].concat());
        assert_eq!(
            WalMessage::parse(keepalive.clone()).unwrap(),
            WalMessage::Keepalive { end: Position(7), reply: true }
        );
        assert_eq!(WalMessage::parse(data.clone()).unwrap(), WalMessage::Data("B".into()));
        assert!((0..keepalive.len()).all(|length| WalMessage::parse(keepalive.slice(..length)).is_err()));
        assert!((0..25).all(|length| WalMessage::parse(data.slice(..length)).is_err()));
    }
}
