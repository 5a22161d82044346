//! A panic on the engine's thread leaves nobody waiting.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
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

fn status_of(address: SocketAddr, request: &str, body: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    let head = "Host: test\r\nConnection: close\r\nContent-Type: application/json";
    write!(stream, "{request} HTTP/1.1\r\n{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply.split(' ').nth(1).unwrap().into()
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
fn every_waiting_caller_gets_an_error_and_the_server_says_that_it_is_unhealthy() {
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
    while engine.is_alive() {
        thread::yield_now();
    }
    let address = serve(engine);
    assert_eq!(status_of(address, "GET /health", ""), "503");
    assert_eq!(status_of(address, "POST /inference/v1/generate", r#"{"token_ids": [1]}"#), "503");
}
