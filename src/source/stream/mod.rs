//! From the slot to rows in memory.

mod buffers;
mod decoder;
mod feed;
pub mod pgoutput;

pub use buffers::Buffer;
pub use decoder::{Decoder, Step};
pub use feed::Feed;
