//! A bounded load, and what it cost the proxy.

use std::{
    collections::HashMap,
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    process::{Child, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use breakgate_test_support::{Home, Value, http};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::upstream::read_message;

pub const CONNECTIONS: usize = 16;

pub struct Work {
    pub request: Value,
    /// Every reply has this, and at least so many bytes.
    pub expected: (&'static str, usize),
    pub calls: usize,
}

pub struct Round {
    /// The proxy's CPU time per call, in microseconds.
    pub cpu: f64,
    pub per_second: f64,
    pub latencies: Vec<Duration>,
}

impl Work {
    fn exchange(&self, stream: &mut Stream, request: &str, reply: &mut Vec<u8>) {
        stream.get_mut().write_all(request.as_bytes()).unwrap();
        read_message(stream, reply).unwrap();
        self.check(reply);
    }

    fn check(&self, reply: &[u8]) {
        let start = String::from_utf8_lossy(&reply[..reply.len().min(400)]);
        assert!(
            start.contains(self.expected.0) && reply.len() >= self.expected.1,
            "{} bytes: {start}",
            reply.len()
        );
    }
}

fn cpu_time(process: u32) -> Duration {
    let of_thread = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    };
    Duration::from_nanos(
        fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().filter_map(of_thread).sum(),
    )
}

/// A line of `/proc/PID/status`, such as `VmRSS`, in KiB.
pub fn memory(process: u32, line: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    status.split_once(line).unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Each of `at_once` threads makes its share of the calls, with a client of its own.
pub fn repeat<C: FnMut() + Send>(
    proxy: u32,
    at_once: usize,
    calls: usize,
    client: impl FnMut(usize) -> C,
) -> Round {
    let clients: Vec<_> = (0..at_once).map(client).collect();
    let time_all = |mut call: C| {
        let time = |_| {
            let start = Instant::now();
            call();
            start.elapsed()
        };
        (0..calls / at_once).map(time).collect::<Vec<_>>()
    };
    measure(proxy, || {
        thread::scope(|scope| {
            let threads: Vec<_> =
                clients.into_iter().map(|client| scope.spawn(move || time_all(client))).collect();
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        })
    })
}

fn measure(proxy: u32, load: impl FnOnce() -> Vec<Duration>) -> Round {
    let (before, start) = (cpu_time(proxy), Instant::now());
    let latencies = load();
    let (calls, elapsed) = (latencies.len() as f64, start.elapsed());
    // The gate's last audit records are part of the cost.
    thread::sleep(Duration::from_millis(120));
    Round {
        cpu: (cpu_time(proxy) - before).as_secs_f64() * 1e6 / calls,
        per_second: calls / elapsed.as_secs_f64(),
        latencies,
    }
}

pub type Stream = BufReader<StreamOwned<ClientConnection, TcpStream>>;

pub struct Target {
    pub process: u32,
    port: u16,
    tls: Arc<ClientConfig>,
}

impl Target {
    pub fn new(process: u32, port: u16, authority: &str) -> Self {
        Self::showing(process, port, authority, None)
    }

    /// `pem` has a client certificate and its key.
    pub fn showing(process: u32, port: u16, authority: &str, pem: Option<&[u8]>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
        let builder =
            ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let tls = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let mut tls = match pem {
            None => tls.with_no_client_auth(),
            Some(pem) => tls
                .with_client_auth_cert(
                    vec![CertificateDer::from_pem_slice(pem).unwrap()],
                    PrivateKeyDer::from_pem_slice(pem).unwrap(),
                )
                .unwrap(),
        };
        tls.resumption = rustls::client::Resumption::disabled();
        Self { process, port, tls: Arc::new(tls) }
    }

    pub fn connect(&self) -> Stream {
        let mut socket = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        socket.set_nodelay(true).and(socket.set_read_timeout(Some(Duration::from_secs(30)))).unwrap();
        let mut tls = ClientConnection::new(self.tls.clone(), "127.0.0.1".try_into().unwrap()).unwrap();
        tls.complete_io(&mut socket).unwrap();
        BufReader::new(StreamOwned::new(tls, socket))
    }

    /// `credentials` are whole header lines.
    pub fn request(&self, verb: &str, credentials: &str, body: &str) -> String {
        let version = if credentials.contains("MCP-Protocol-Version") {
            ""
        } else {
            "MCP-Protocol-Version: 2025-11-25\r\n"
        };
        format!(
            "{verb} /mcp HTTP/1.1\r\nHost: 127.0.0.1:{}\r\n{credentials}Content-Type: application/json\r\n\
             Accept: application/json, text/event-stream\r\n{version}Content-Length: {}\r\n\r\n{body}",
            self.port,
            body.len()
        )
    }

    pub fn load(&self, work: &Work, connections: usize, credentials: impl Fn() -> String) -> Round {
        let body = work.request.to_string();
        repeat(self.process, connections, work.calls, |_| {
            let requests: Vec<_> =
                (0..work.calls / connections).map(|_| self.request("POST", &credentials(), &body)).collect();
            let (mut stream, mut requests, mut reply) = (self.connect(), requests.into_iter(), Vec::new());
            move || work.exchange(&mut stream, &requests.next().unwrap(), &mut reply)
        })
    }

    /// With a full handshake for each call.
    pub fn load_with_new_connections(&self, work: &Work, credentials: &str) -> Round {
        let request = self.request("POST", credentials, &work.request.to_string());
        repeat(self.process, 4, work.calls, |_| {
            || work.exchange(&mut self.connect(), &request, &mut Vec::new())
        })
    }
}

/// Through the real `breakgate connect`, which ends when its input does.
pub fn through_connect(machine: &Home, gate: u32, work: &Work, at_once: usize) -> Round {
    let mut child: Child =
        machine.command(&["connect"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    writeln!(input, "{}", http::request("initialize", http::hello("2025-11-25"))).unwrap();
    output.next().unwrap().unwrap();
    let round = measure(gate, || {
        let (mut sent, mut latencies, mut request) = (HashMap::new(), Vec::new(), work.request.clone());
        for id in 0..work.calls + at_once {
            if id >= at_once {
                let reply = output.next().unwrap().unwrap();
                work.check(reply.as_bytes());
                let id = serde_json::from_str::<Value>(&reply).unwrap()["id"].as_u64().unwrap();
                latencies.push(sent.remove(&id).map(|start: Instant| start.elapsed()).unwrap());
            }
            if id < work.calls {
                request["id"] = id.into();
                sent.insert(id as u64, Instant::now());
                input.write_all(format!("{request}\n").as_bytes()).unwrap();
            }
        }
        latencies
    });
    drop(input);
    child.wait().unwrap();
    round
}
