mod model;
mod worker;

fn main() {}
