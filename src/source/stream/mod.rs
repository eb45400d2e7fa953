//! From the slot to rows in memory.

mod backlog;
mod buffers;
mod decoder;
mod feed;
mod labels;
pub mod pgoutput;

pub use backlog::Backlog;
pub use buffers::{Buffer, Places};
pub use decoder::{Decoder, Step};
pub use feed::Feed;
