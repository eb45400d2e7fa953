mod model;
mod postgres;
mod storage;
mod worker;

fn main() {}
