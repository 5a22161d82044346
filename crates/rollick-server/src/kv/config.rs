//! The flags of the prefill/decode split.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Prefill/decode split", about = None, long_about = None)]
pub(crate) struct KvConfig {
    /// Take part in KV transfers, and listen for them on this port; 0 takes any free one
    #[arg(long = "kv-port", id = "kv_port", value_name = "N")]
    pub port: Option<u16>,
    /// The address that tickets send decoders to (default: --host)
    #[arg(long = "kv-host", id = "kv_host", value_name = "HOST", requires = "kv_port")]
    pub host: Option<String>,
    /// The prefillers that tickets may name: addresses, CIDR ranges or host names
    #[arg(long = "kv-peers", value_name = "HOSTS", requires = "kv_port", value_delimiter = ',',
        default_value = "127.0.0.0/8,::1,localhost", value_parser = Peer::parse)]
    peers: Vec<Peer>,
    /// How long a prompt's KV is kept for a decoder that neither reads nor renews it
    #[arg(long = "kv-lease-seconds", value_name = "SECONDS", requires = "kv_port",
        default_value = "30", value_parser = seconds)]
    pub lease: Duration,
    /// How long a decoder waits for a silent prefiller
    #[arg(long = "kv-timeout-seconds", value_name = "SECONDS", requires = "kv_port",
        default_value = "10", value_parser = seconds)]
    pub timeout: Duration,
    /// What a decoder does when a transfer fails
    #[arg(
        long = "kv-load-failure-policy",
        value_name = "POLICY",
        requires = "kv_port",
        default_value = "recompute"
    )]
    pub failure_policy: FailurePolicy,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum FailurePolicy {
    /// Compute the prompt here
    Recompute,
    /// Answer with an error
    Fail,
}

#[derive(Clone)]
enum Peer {
    Range(IpNet),
    Name(String),
}

impl Peer {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let is_name = text.contains(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        match text.parse().or(text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(range) => Ok(Self::Range(range)),
            Err(_) if is_name => Ok(Self::Name(text.into())),
            Err(_) => Err("expected an address, a CIDR range or a host name, with no port"),
        }
    }
}

impl KvConfig {
    /// A name must be listed itself: resolving whatever a request names would already be a connection.
    pub fn may_dial(&self, host: &str) -> bool {
        self.peers.iter().any(|peer| match peer {
            Peer::Range(range) => host.parse().is_ok_and(|ip: IpAddr| range.contains(&ip)),
            Peer::Name(name) => name.eq_ignore_ascii_case(host),
        })
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected 0.1 to 86400")
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn config(flags: &str) -> Result<KvConfig, clap::Error> {
        let command = KvConfig::augment_args(Command::new("test").no_binary_name(true));
        KvConfig::from_arg_matches(&command.try_get_matches_from(flags.split_whitespace())?)
    }

    #[test]
    fn only_listed_peers_may_be_dialled() {
        let hosts =
            ["127.0.0.2", "::1", "LocalHost", "192.0.2.7", "prefill-0", "127.1", "0.0.0.0", ""];
        let allowed = |flags| hosts.map(|host| config(flags).unwrap().may_dial(host) as u8);
        assert_eq!(allowed(""), [1, 1, 1, 0, 0, 0, 0, 0]);
        assert_eq!(
            allowed("--kv-port 0 --kv-peers 192.0.2.0/24,prefill-0"),
            [0, 0, 0, 1, 1, 0, 0, 0]
        );
    }

    #[test]
    fn flags_that_could_have_no_effect_are_refused() {
        for flags in
            ["--kv-lease-seconds 5", "--kv-port 0 --kv-peers a:1", "--kv-port 0 --kv-peers 10.1"]
        {
            assert!(config(flags).is_err(), "{flags}");
        }
    }
}
