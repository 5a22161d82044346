//! The flags that say whose process groups the server may join.

use std::net::IpAddr;
use std::time::Duration;

use clap::value_parser;
use ipnet::IpNet;
use tokio::net::lookup_host;

use crate::error::ApiError;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Weights over torch.distributed", about = None, long_about = None)]
pub(crate) struct SenderConfig {
    /// The trainers whose process groups may be joined: addresses or CIDR ranges
    #[arg(long, value_name = "RANGES", value_delimiter = ',', default_value = "127.0.0.0/8,::1",
        value_parser = range)]
    weight_senders: Vec<IpNet>,
    /// How long joining a group, or receiving one bucket, may take
    #[arg(long, value_name = "SECONDS", default_value_t = 300,
        value_parser = value_parser!(u32).range(1..=86_400))]
    weight_timeout_seconds: u32,
}

fn range(text: &str) -> Result<IpNet, &'static str> {
    (text.parse().or(text.parse::<IpAddr>().map(IpNet::from)))
        .map_err(|_| "expected an address or a CIDR range, with no port")
}

impl SenderConfig {
    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.weight_timeout_seconds.into())
    }

    /// The caller dials the result and never the name, which could resolve to another the next time.
    pub(crate) async fn resolve(&self, host: &str) -> Result<IpAddr, ApiError> {
        let refuse = |problem: String| ApiError::bad_request("master_address", &problem);
        let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let found = lookup_host((bare, 0)).await;
        let found = found.map_err(|error| refuse(format!("cannot be resolved: {error}")))?;
        let addresses: Vec<_> = found.map(|address| address.ip().to_canonical()).collect();
        let allowed = |ip: &&IpAddr| self.weight_senders.iter().any(|range| range.contains(*ip));
        let chosen = addresses.iter().filter(allowed).min_by_key(|ip| ip.is_ipv6());
        chosen.copied().ok_or_else(|| refuse(format!("is {addresses:?}, not in --weight-senders")))
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn config(flags: &str) -> Result<SenderConfig, clap::Error> {
        let command = SenderConfig::augment_args(Command::new("test").no_binary_name(true));
        SenderConfig::from_arg_matches(&command.try_get_matches_from(flags.split_whitespace())?)
    }

    /// These hosts are numbers, so nothing is looked up, and `resolve` dials nothing.
    #[tokio::test]
    async fn only_listed_senders_are_allowed() {
        let hosts = ["127.0.0.2", "[::1]", "192.0.2.7", "::ffff:192.0.2.7", "0.0.0.0"];
        for (flags, expected) in [
            ("", [true, true, false, false, false]),
            ("--weight-senders 192.0.2.0/24,127.0.0.1", [false, false, true, true, false]),
        ] {
            for (host, allowed) in hosts.into_iter().zip(expected) {
                assert_eq!(config(flags).unwrap().resolve(host).await.is_ok(), allowed, "{host}");
            }
        }
        assert!(config("--weight-senders 127.0.0.1:80").is_err());
    }
}
