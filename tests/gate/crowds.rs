//! Strangers, slow readers and greedy agents hold up nobody else. All come from one address, as through a tunnel.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use breakgate_test_support::{double::text_result, *};

use crate::code_flow::setting;

type Tls = rustls::StreamOwned<rustls::ClientConnection, TcpStream>;

fn connect(gate: &Gate) -> TcpStream {
    let socket = TcpStream::connect(("127.0.0.1", gate.port)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// Sends the start of a request over HTTP/1.1, and reads nothing.
fn sender(gate: &Gate) -> impl Fn(&str, &str) -> Tls {
    let config =
        gate.text(&["ca"], "fingerprint").parse::<breakgate_certs::Pin>().unwrap().client_config().unwrap();
    let config = std::sync::Arc::new(config);
    move |line, rest| {
        let tls = rustls::ClientConnection::new(config.clone(), "localhost".try_into().unwrap()).unwrap();
        let mut stream = rustls::StreamOwned::new(tls, connect(gate));
        let _ = write!(stream, "{line} HTTP/1.1\r\nHost: 127.0.0.1:{}\r\n{rest}", gate.port);
        stream
    }
}

fn status(stream: &mut Tls) -> String {
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start[9..]).into()
}

#[cfg(unix)]
#[test]
fn strangers_who_hold_connections_lose_the_oldest_and_shut_no_agent_out() {
    rlimit::increase_nofile_limit(8192).unwrap();
    let (_debugger, gate) = setting("");
    let (regular, newcomer) = (gate.bearer("a", "viewer"), gate.joined("b", "viewer"));
    let (mut stream, send) = (regular.listen(), sender(&gate));
    let mut crowd: Vec<_> = (0..1100).map(|_| connect(&gate)).collect();
    let _slow: Vec<_> = (0..50).map(|_| send("POST /token", "Content-Length: 100\r\n\r\ngrant")).collect();
    // Well before the ten seconds that a handshake may take.
    crowd[0].set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
    assert_eq!(crowd[0].read(&mut [0]).unwrap(), 0);

    newcomer.run(&["call", "Echo"]).ok();
    gate.edit_config(|config| config + "\n");
    assert_eq!(stream.next().unwrap()["method"], "notifications/tools/list_changed");
}

#[test]
fn strangers_who_hold_requests_on_one_agents_connections_lose_the_oldest() {
    let (_debugger, gate) = setting("");
    let mut keyed = KeyedAgent::enrol(&gate, "a", "viewer");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let first_answer = runtime.block_on(async {
        let mut config = gate
            .text(&["ca"], "fingerprint")
            .parse::<breakgate_certs::Pin>()
            .unwrap()
            .client_config()
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec()];
        let (connector, mut answers) =
            (tokio_rustls::TlsConnector::from(std::sync::Arc::new(config)), tokio::task::JoinSet::new());
        for _ in 0..5 {
            let socket = tokio::net::TcpStream::connect(("127.0.0.1", gate.port)).await.unwrap();
            let tls = hyper_util::rt::TokioIo::new(
                connector.connect("localhost".try_into().unwrap(), socket).await.unwrap(),
            );
            let (mut requests, driver) =
                hyper::client::conn::http2::handshake(hyper_util::rt::TokioExecutor::new(), tls)
                    .await
                    .unwrap();
            tokio::spawn(driver);
            for _ in 0..210 {
                let never = futures_util::stream::pending::<
                    Result<hyper::body::Frame<bytes::Bytes>, std::io::Error>,
                >();
                let request = ::http::Request::post(format!("{}/token", gate.url))
                    .body(http_body_util::StreamBody::new(never));
                answers.spawn(requests.send_request(request.unwrap()));
            }
        }
        answers.join_next().await.unwrap().unwrap().unwrap().status()
    });
    assert_eq!(first_answer, 503);
    keyed.renew(&gate);
    keyed.call("Echo", json!({})).text();
}

#[test]
fn a_head_past_its_limit_and_a_body_that_never_comes_are_refused() {
    let (_debugger, gate) = setting("");
    let send = sender(&gate);
    let padded =
        |size: usize| send("GET /.well-known/jwks.json", &format!("Cookie: {}\r\n\r\n", "a".repeat(size)));
    assert_eq!(status(&mut padded(31 << 10)), "200");
    // With some of it unread, the reset can overtake the answer.
    let mut answer = String::new();
    let _ = padded(64 << 10).read_to_string(&mut answer);
    assert!(answer.is_empty() || answer.starts_with("HTTP/1.1 431"), "{answer}");
    let (mut silent, mut unfinished) =
        (connect(&gate), send("POST /token", "Content-Length: 100\r\n\r\ngrant"));
    assert_eq!((status(&mut unfinished), silent.read(&mut [0]).unwrap()), ("400".into(), 0));
}

#[test]
fn a_connection_serves_on_after_a_refusal_that_came_before_its_body() {
    let (_debugger, gate) = setting("");
    let mut stream = sender(&gate)("POST /mcp", "Content-Length: 2\r\n\r\n");
    assert_eq!(status(&mut stream), "401");
    let next = format!("GET /.well-known/jwks.json HTTP/1.1\r\nHost: 127.0.0.1:{}", gate.port);
    write!(stream, "{{}}{next}\r\nConnection: close\r\n\r\n").unwrap();
    let mut rest = String::new();
    let _ = stream.read_to_string(&mut rest);
    assert_has(rest, "HTTP/1.1 200");
}

#[test]
fn an_agent_that_reads_no_reply_slows_only_itself_and_ties_up_only_so_much() {
    let (debugger, gate) = setting("");
    let large = text_result(&"a".repeat(60 << 20)).to_string();
    debugger.on_only("GetPEB", move |request, peer| {
        peer.reply(200, "", format!(r#"{{"jsonrpc":"2.0","id":{},"result":{large}}}"#, request.json["id"]));
    });
    let (deaf, other, send) = (gate.bearer("deaf", "viewer"), gate.bearer("other", "viewer"), sender(&gate));
    let body = http::call("GetPEB", json!({})).to_string();
    let request = format!(
        "Authorization: {}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        deaf.authorization,
        body.len()
    );
    let unread = [(); 5].map(|()| send("POST /mcp", &request));
    wait_until("the limit", || deaf.ask("ping", json!({})).status == 429);
    deaf.ask("ping", json!({})).is_rpc_error(-32600, "256 MiB");
    other.call("Echo", json!({})).text();
    drop(unread);
    wait_until("room", || deaf.ask("ping", json!({})).status == 200);
}

#[test]
fn an_upstreams_reply_and_its_tools_have_limits() {
    let (debugger, gate) = setting("");
    debugger.on_only("GetPEB", |_, peer| {
        peer.raw(format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", (64 << 20) + 1))
    });
    let agent = gate.bearer("a", "viewer");
    agent.call("GetPEB", json!({})).is_tool_error("64 MiB");
    debugger.tools.lock().unwrap().extend((0..4096).map(|n| double::tool(&format!("t{n}"))));
    agent.tools();
    gate.process.wait_for_line("over 4096 tools");
}

#[test]
fn requests_count_with_their_parsed_size_until_the_legacy_stream_has_taken_their_answers() {
    let debugger = Double::mcp("d", &["large", "small"]).with_config("classes.read = ['large', 'small']");
    debugger.answer("large", text_result(&"a".repeat(30 << 20)));
    let gate = Gate::before(&debugger, "");
    let deaf = gate.bearer("deaf", "viewer");
    let mut stream = sender(&gate)("GET /sse", &format!("Authorization: {}\r\n\r\n", deaf.authorization));
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(&mut stream)).map(Result::unwrap);
    let poster = deaf.at(&lines.find_map(|line| line.strip_prefix("data: ").map(String::from)).unwrap());
    let mut sent = 0;
    let mut is_taken = |tool, arguments| {
        let is_taken = poster.call(tool, arguments).status == 202;
        sent += usize::from(is_taken);
        let ended = || gate.audit().iter().filter(|record| record["event"] == "result").count();
        wait_until("the call to end", || ended() == sent);
        is_taken
    };
    assert!(is_taken("large", json!({})));
    // Each is 0.8 MB as text, and counts as 39.
    let taken = (0..10).take_while(|_| is_taken("small", json!({"values": vec![0; 400_000]}))).count();
    assert!((5..=6).contains(&taken), "{taken}");
    drop(stream);
    wait_until("room", || deaf.call("small", json!({"values": vec![0; 400_000]})).status == 200);
}

#[cfg(unix)]
#[test]
fn an_agent_that_fills_the_port_loses_its_own_oldest_connections() {
    let debugger = Double::like("x64dbg");
    let mut home = Home::with_config(&debugger.table("d"));
    home.launcher = ["sh", "-c", r#"ulimit -n 128 && exec "$@""#, "sh"].map(String::from).into();
    let gate = Gate::start(home, &[]);
    let (greedy, other, send) =
        (gate.bearer("greedy", "viewer"), gate.bearer("other", "viewer"), sender(&gate));
    let mut stream = other.listen();
    let listen = |_| {
        let mut tls = send("GET /mcp", &format!("Authorization: {}\r\n\r\n", greedy.authorization));
        assert_eq!(status(&mut tls), "200");
        tls
    };
    let _held: Vec<_> = (0..150).map(listen).collect();
    gate.joined("late", "viewer").run(&["call", "Echo"]).ok();
    gate.edit_config(|config| config + "\n");
    assert_eq!(stream.next().unwrap()["method"], "notifications/tools/list_changed");
    assert_has(gate.audited(json!({"event": "connect"})), "the port is full");
}
