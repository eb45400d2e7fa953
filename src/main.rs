mod api;
mod capture;
mod cli;
mod cluster;
#[cfg(test)]
mod layers;
mod load;
mod logic;
mod model;
mod operator;
mod postgres;
mod source;
mod storage;
mod target;
mod verify;
mod worker;
mod worker_state;
mod zone;

fn main() -> std::process::ExitCode {
    // Fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring is our one provider, though it has no post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    cli::main()
}
