//! Parses the messages of pgoutput, protocol versions 1 and 2. Values are borrowed from the read buffer.

use crate::model::{Position, calendar::POSTGRES_EPOCH_MICROS};

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    Begin {
        commit: Position,
        time_us: i64,
        xid: u32,
    },
    Commit {
        end: Position,
    },
    Relation(Relation),
    /// An insert has only `new`, and a delete only `old`.
    Change {
        oid: u32,
        old: Option<Old<'a>>,
        new: Option<Tuple<'a>>,
    },
    Truncate(Vec<u32>),
    /// Types, origins and other applications' messages.
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Relation {
    pub oid: u32,
    pub columns: Vec<RelationColumn>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RelationColumn {
    pub name: Vec<u8>,
    pub in_identity: bool,
    pub type_oid: u32,
    pub type_modifier: i32,
}

pub type Tuple<'a> = Vec<Datum<'a>>;

#[derive(Debug, PartialEq)]
pub struct Old<'a> {
    /// If false, only the replica identity's columns have values.
    pub whole: bool,
    pub tuple: Tuple<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Datum<'a> {
    Null,
    Unchanged,
    Text(&'a [u8]),
    Binary(&'a [u8]),
}

/// None if the message is cut short, has extra bytes, or is of an unknown type.
pub fn parse(bytes: &[u8]) -> Option<Message<'_>> {
    let mut input = Input(bytes);
    let message = match input.byte()? {
        b'B' => Message::Begin {
            commit: input.lsn()?,
            time_us: i64::from_be_bytes(input.array()?).checked_add(POSTGRES_EPOCH_MICROS)?,
            xid: input.word()?,
        },
        b'C' => {
            let (_flags, _commit, end, _time) = (input.byte()?, input.lsn()?, input.lsn()?, input.array::<8>()?);
            Message::Commit { end }
        }
        b'R' => {
            let (oid, _schema, _name, _identity) = (input.word()?, input.name()?, input.name()?, input.byte()?);
            Message::Relation(Relation {
                oid,
                columns: (0..input.count()?).map(|_| input.column()).collect::<Option<_>>()?,
            })
        }
        b'I' => Message::Change { oid: input.word()?, old: None, new: Some(input.new_tuple()?) },
        b'U' => {
            let oid = input.word()?;
            let old = if input.0.first()? == &b'N' { None } else { Some(input.old_tuple()?) };
            // An update always gets an old row, which tells it from an insert. That row is empty if the key is
            // unchanged.
            Message::Change {
                oid,
                old: old.or(Some(Old { whole: false, tuple: Vec::new() })),
                new: Some(input.new_tuple()?),
            }
        }
        b'D' => Message::Change { oid: input.word()?, old: Some(input.old_tuple()?), new: None },
        b'T' => {
            let (count, _options) = (input.word()?, input.byte()?);
            Message::Truncate((0..count).map(|_| input.word()).collect::<Option<_>>()?)
        }
        b'Y' | b'O' | b'M' => return Some(Message::Other),
        _ => return None,
    };
    input.0.is_empty().then_some(message)
}

/// The messages with which protocol 2 sends a large transaction before it has ended.
#[derive(Debug, PartialEq)]
pub enum StreamControl {
    /// The messages until the next `Stop` belong to this transaction.
    Start {
        xid: u32,
    },
    Stop,
    /// Holds the two messages that would have begun and ended the transaction if it had been sent whole.
    Commit {
        xid: u32,
        begin: Vec<u8>,
        commit: Vec<u8>,
    },
    /// The two ids are equal if the whole transaction was rolled back.
    Abort {
        xid: u32,
        subtransaction: u32,
    },
}

/// None for any other message, and for one that is malformed.
pub fn parse_stream_control(bytes: &[u8]) -> Option<StreamControl> {
    let mut input = Input(bytes);
    let control = match input.byte()? {
        b'S' => {
            let (xid, _is_first) = (input.word()?, input.byte()?);
            StreamControl::Start { xid }
        }
        b'E' => StreamControl::Stop,
        b'c' => {
            let (xid, fields) = (input.word()?, input.0);
            let (_flags, position, _end, time) =
                (input.byte()?, input.array::<8>()?, input.lsn()?, input.array::<8>()?);
            let begin = [b"B".as_slice(), &position, &time, &xid.to_be_bytes()].concat();
            StreamControl::Commit { xid, begin, commit: [b"C", fields].concat() }
        }
        b'A' => StreamControl::Abort { xid: input.word()?, subtransaction: input.word()? },
        _ => return None,
    };
    input.0.is_empty().then_some(control)
}

/// Splits a message between `Start` and `Stop` into its tag, the id of its subtransaction, and the rest. Without that
/// id, it is a message of protocol 1. None if it is cut short.
pub fn split_streamed(bytes: &[u8]) -> Option<(u8, u32, &[u8])> {
    let mut input = Input(bytes);
    Some((input.byte()?, input.word()?, input.0))
}

/// The OID in the first bytes of an insert, an update or a delete.
pub fn changed_relation(head: &[u8]) -> Option<u32> {
    let mut input = Input(head);
    input.byte().filter(|tag| b"IUD".contains(tag)).and_then(|_| input.word())
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn count(&mut self) -> Option<usize> {
        self.array().map(u16::from_be_bytes).map(usize::from)
    }

    fn word(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn lsn(&mut self) -> Option<Position> {
        self.array().map(u64::from_be_bytes).map(Position)
    }

    fn name(&mut self) -> Option<&'a [u8]> {
        let name = self.0.split_off(..memchr::memchr(0, self.0)?)?;
        self.byte().and(Some(name))
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        let length = self.word()?;
        self.0.split_off(..length as usize)
    }

    fn column(&mut self) -> Option<RelationColumn> {
        Some(RelationColumn {
            in_identity: self.byte()? & 1 == 1,
            name: self.name()?.to_vec(),
            type_oid: self.word()?,
            type_modifier: self.word()? as i32,
        })
    }

    fn new_tuple(&mut self) -> Option<Tuple<'a>> {
        self.byte().filter(|&tag| tag == b'N').and_then(|_| self.tuple())
    }

    fn old_tuple(&mut self) -> Option<Old<'a>> {
        let tag = self.byte().filter(|tag| b"KO".contains(tag))?;
        Some(Old { whole: tag == b'O', tuple: self.tuple()? })
    }

    fn tuple(&mut self) -> Option<Tuple<'a>> {
        let count = self.count()?;
        let mut tuple = Vec::with_capacity(count.min(self.0.len()));
        for _ in 0..count {
            tuple.push(match self.byte()? {
                b'n' => Datum::Null,
                b'u' => Datum::Unchanged,
                b't' => Datum::Text(self.sized()?),
                b'b' => Datum::Binary(self.sized()?),
                _ => return None,
            });
        }
        Some(tuple)
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    /// None is NULL, and `Some(None)` is unchanged.
    pub type Cell = Option<Option<Vec<u8>>>;

    pub fn write_change(tag: u8, tuples: &[(u8, &[Cell])]) -> Vec<u8> {
        let mut bytes = vec![tag, 0, 0, 0, 1];
        for (tag, cells) in tuples {
            bytes.push(*tag);
            bytes.extend((cells.len() as u16).to_be_bytes());
            for cell in *cells {
                match cell {
                    None => bytes.push(b'n'),
                    Some(None) => bytes.push(b'u'),
                    Some(Some(text)) => bytes.extend([b"t", &(text.len() as u32).to_be_bytes()[..], text].concat()),
                }
            }
        }
        bytes
    }

    fn data(cells: &[Cell]) -> Tuple<'_> {
        cells
            .iter()
            .map(|cell| cell.as_ref().map_or(Datum::Null, |text| text.as_deref().map_or(Datum::Unchanged, Datum::Text)))
            .collect()
    }

    fn cells() -> impl Strategy<Value = Vec<Cell>> {
        prop::collection::vec(prop::option::of(prop::option::of(prop::collection::vec(any::<u8>(), 0..6))), 0..6)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_update_reads_back_and_no_part_of_it_does(old in cells(), new in cells()) {
            let bytes = write_change(b'U', &[(b'O', &old), (b'N', &new)]);
            let wanted = Message::Change { oid: 1, old: Some(Old { whole: true, tuple: data(&old) }), new: Some(data(&new)) };
            prop_assert_eq!(parse(&bytes), Some(wanted));
            for length in 0..bytes.len() {
                prop_assert_eq!(parse(&bytes[..length]), None);
            }
        }

        #[test]
        fn garbage_never_reads_as_a_message_with_bytes_to_spare(
            tag in prop::sample::select(&b"BCRIUDT"[..]),
            rest in prop::collection::vec(prop::sample::select(&b"\0\0\0\0\x01\x02\xffNKOntub"[..]), 0..40),
        ) {
            let bytes = [&[tag][..], &rest].concat();
            let longer = [&bytes[..], b"x"].concat();
            prop_assert!(parse(&bytes).is_none() || parse(&longer).is_none());
        }
    }
}
