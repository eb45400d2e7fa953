//! Tracks the messages on a connection, to know whether the client is waiting for a response.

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
        // The startup message has no tag. It ends in ReadyForQuery, so it is counted as a query.
        let sent = Framing { header: [QUERY; HEADER], seen: 1 };
        Self { sent, received: Framing::default(), unanswered: 0, bytes: 0 }
    }

    pub fn sent(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.sent.advance(bytes, |tag| self.unanswered += u32::from(matches!(tag, QUERY | SYNC)));
    }

    pub fn received(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        // CopyInResponse counts as a response: the server then waits for rows, and ignores the Sync sent with the COPY.
        let answers = |tag| u32::from(matches!(tag, READY | COPY_IN));
        self.received.advance(bytes, |tag| self.unanswered = self.unanswered.saturating_sub(answers(tag)));
    }

    /// Returns the size of the incoming message, or only that of a header while its header is incomplete.
    pub fn incoming_size(&self) -> usize {
        self.received.size()
    }

    /// If a response is outstanding, returns the total number of bytes sent and received.
    pub fn bytes_if_waiting(&self) -> Option<u64> {
        (self.unanswered > 0).then_some(self.bytes)
    }
}

/// Finds the boundaries of messages in a stream that arrives in arbitrary chunks.
#[derive(Default)]
struct Framing {
    header: [u8; HEADER],
    /// How many bytes of the current message have passed.
    seen: usize,
}

impl Framing {
    /// Calls `on_message` with the tag of each message that ends in these bytes.
    fn advance(&mut self, mut bytes: &[u8], mut on_message: impl FnMut(u8)) {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(self.size() - self.seen));
            if self.seen < HEADER {
                self.header[self.seen..][..part.len()].copy_from_slice(part);
            }
            self.seen += part.len();
            bytes = rest;
            if self.seen == self.size() {
                on_message(self.header[0]);
                self.seen = 0;
            }
        }
    }

    /// Returns the size of the current message, or only that of a header while its header is incomplete.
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
    fn the_client_waits_until_every_request_has_a_response() {
        let mut traffic = Traffic::new();
        traffic.sent(&framed(0, b"startup")[1..]);
        assert_eq!(traffic.bytes_if_waiting(), Some(11));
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
        for (sent, received, is_waiting) in steps {
            sent.bytes().for_each(|tag| traffic.sent(&framed(tag, b"")));
            received.bytes().for_each(|tag| traffic.received(&framed(tag, b"Z")));
            assert_eq!(traffic.bytes_if_waiting().is_some(), is_waiting, "after {sent} and {received}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn messages_are_found_however_the_bytes_are_cut(messages: Vec<(u8, Vec<u8>)>, cut in 1..40usize) {
            let bytes: Vec<_> = messages.iter().flat_map(|(tag, body)| framed(*tag, body)).collect();
            let (mut framing, mut tags) = (Framing::default(), Vec::new());
            bytes.chunks(cut).for_each(|part| framing.advance(part, |tag| tags.push(tag)));
            prop_assert!(tags.iter().eq(messages.iter().map(|(tag, _)| tag)));
        }
    }
}
