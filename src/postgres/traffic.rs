//! Follows the messages on a connection, to know whether the server owes an answer.

use super::wire::HEADER;

const QUERY: u8 = b'Q';
const SYNC: u8 = b'S';
const READY: u8 = b'Z';
const COPY_IN: u8 = b'G';

pub struct Traffic {
    sent: Framing,
    received: Framing,
    unanswered: u32,
    bytes: u64,
}

impl Traffic {
    pub fn new() -> Self {
        // The startup message has no tag, and is answered like a query.
        let sent = Framing { header: [QUERY; HEADER], seen: 1 };
        Self { sent, received: Framing::default(), unanswered: 0, bytes: 0 }
    }

    pub fn sent(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.sent.pass(bytes, |tag| self.unanswered += u32::from(matches!(tag, QUERY | SYNC)));
    }

    pub fn received(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        // When a COPY asks for rows it is our turn again, and the Sync that came with it is never answered.
        let answers = |tag| u32::from(matches!(tag, READY | COPY_IN));
        self.received.pass(bytes, |tag| self.unanswered = self.unanswered.saturating_sub(answers(tag)));
    }

    /// The size of the message that is arriving, as far as it is known.
    pub fn incoming_size(&self) -> usize {
        self.received.size()
    }

    /// How many bytes have passed, if an answer is owed.
    pub fn owed_at(&self) -> Option<u64> {
        (self.unanswered > 0).then_some(self.bytes)
    }
}

/// Finds the ends of messages, however the bytes are cut.
#[derive(Default)]
struct Framing {
    header: [u8; HEADER],
    /// Of the present message.
    seen: usize,
}

impl Framing {
    fn pass(&mut self, mut bytes: &[u8], mut ended: impl FnMut(u8)) {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(self.size() - self.seen));
            if self.seen < HEADER {
                self.header[self.seen..][..part.len()].copy_from_slice(part);
            }
            (self.seen, bytes) = (self.seen + part.len(), rest);
            if self.seen == self.size() {
                ended(self.header[0]);
                self.seen = 0;
            }
        }
    }

    /// As far as it is known.
    fn size(&self) -> usize {
        let [_, length @ ..] = self.header;
        if self.seen < HEADER { HEADER } else { HEADER.max(1 + u32::from_be_bytes(length) as usize) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{super::wire::tests::framed, *};
    use crate::model::testing::seeded;

    #[test]
    fn an_answer_is_owed_until_every_request_has_had_one() {
        let mut traffic = Traffic::new();
        traffic.sent(&framed(0, b"startup")[1..]);
        assert_eq!(traffic.owed_at(), Some(11));
        let steps = [
            ("p", "RSK", true),
            ("", "Z", false),
            ("CSBES", "3Z", true),
            ("", "2DCZ", false),
            ("BES", "2G", false),
            ("ddcS", "C", true),
            ("", "Z", false),
            ("Q", "EZ", false),
        ];
        for (sent, received, is_owed) in steps {
            sent.bytes().for_each(|tag| traffic.sent(&framed(tag, b"")));
            received.bytes().for_each(|tag| traffic.received(&framed(tag, b"Z")));
            assert_eq!(traffic.owed_at().is_some(), is_owed, "after {sent} and {received}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn messages_are_found_however_the_bytes_are_cut(messages: Vec<(u8, Vec<u8>)>, cut in 1..40usize) {
            let bytes: Vec<_> = messages.iter().flat_map(|(tag, body)| framed(*tag, body)).collect();
            let (mut framing, mut tags) = (Framing::default(), Vec::new());
            bytes.chunks(cut).for_each(|part| framing.pass(part, |tag| tags.push(tag)));
            prop_assert!(tags.iter().eq(messages.iter().map(|(tag, _)| tag)));
        }
    }
}
