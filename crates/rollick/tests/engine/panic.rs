//! A panic on the engine's thread leaves nobody waiting.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use clap::{Args, Command, FromArgMatches};
use futures_executor::block_on;
use rollick::{Engine, EngineError, Observer, PauseMode, SampleReport};
use rollick_model::DType;
use rollick_server::{Server, ServerConfig};
use serde_json::json;

use crate::support::{Folder, probe};

struct Bomb;

impl Observer for Bomb {
    fn first_token(&self, _: Duration) {
        panic!("on purpose");
    }
    fn next_token(&self, _: Duration) {}
    fn finish(&self, _: &SampleReport) {}
}

/// Bytes that hold up the engine's thread when it reads them, until they end it.
struct Mine(Vec<u8>, Arc<Barrier>);

impl AsRef<[u8]> for Mine {
    fn as_ref(&self) -> &[u8] {
        if thread::current().name() == Some("rollick-engine") {
            self.1.wait();
            panic!("on purpose");
        }
        &self.0
    }
}

fn call(address: SocketAddr, request: &str, body: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    let head = "Host: test\r\nConnection: close\r\nContent-Type: application/json";
    write!(stream, "{request} HTTP/1.1\r\n{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

fn serve(engine: Engine) -> SocketAddr {
    let flags =
        ServerConfig::augment_args(Command::new("test")).get_matches_from(["test", "--port", "0"]);
    let server = Server::bind(ServerConfig::from_arg_matches(&flags).unwrap()).unwrap();
    let address = server.local_addr().unwrap();
    thread::spawn(|| server.run(engine));
    address
}

#[test]
fn every_waiting_caller_gets_an_error() {
    let folder = Folder::random(DType::Bf16, json!({}));
    let engine = folder.engine();
    engine.observe(Arc::new(Bomb)).unwrap();
    engine.pause(PauseMode::Keep, true).wait().unwrap();
    let (whole, mut stream) = (engine.submit(probe()).unwrap(), engine.stream(probe()).unwrap());
    engine.resume().wait().unwrap();
    let update = engine.update_weights(folder.update(&engine, "next")).unwrap();

    assert_eq!(whole.wait().unwrap_err(), EngineError::Stopped);
    assert_eq!(block_on(stream.next()).unwrap_err(), EngineError::Stopped);
    assert_eq!(update.wait(), Err(EngineError::Stopped));
    assert_eq!(engine.generate(probe()).unwrap_err(), EngineError::Stopped);
    assert_eq!(engine.pause(PauseMode::Wait, true).wait(), Err(EngineError::Stopped));
}

#[test]
fn a_server_answers_its_waiting_clients_and_turns_unhealthy() {
    let (folder, trigger) = (Folder::random(DType::Bf16, json!({})), Arc::new(Barrier::new(2)));
    let engine = folder.engine();
    let mut update = folder.update(&engine, "next");
    let norm = update.tensors.iter_mut().find(|tensor| tensor.name == "model.norm.weight").unwrap();
    norm.data = Arc::new(Mine((*norm.data).as_ref().to_vec(), trigger.clone()));
    let _update = engine.update_weights(update).unwrap();
    let address = serve(engine);
    let generate = move || call(address, "POST /inference/v1/generate", r#"{"token_ids": [1]}"#);
    let waiting = thread::spawn(generate);
    while !call(address, "GET /load", "").ends_with(r#"{"server_load":1}"#) {
        thread::yield_now();
    }
    assert!(call(address, "GET /health", "").starts_with("HTTP/1.1 200"));

    trigger.wait();
    for reply in [waiting.join().unwrap(), generate()] {
        assert!(reply.starts_with("HTTP/1.1 503"), "{reply}");
    }
    // The thread answers its callers a moment before it has ended.
    assert!((0..10_000).any(|_| call(address, "GET /health", "").starts_with("HTTP/1.1 503")));
}
