//! Debian's nginx and HAProxy, each as one thread before the same upstream.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    process::Command,
};

use breakgate_test_support::{
    process::{Process, run},
    *,
};

pub struct Rival {
    pub process: Process,
    pub port: u16,
}

/// A folder with `leaf.pem` for 127.0.0.1, from `root.pem`, and with `signer.pem` to check the key's tokens.
pub fn folder(signer: &keyed::Key) -> Home {
    const P256_KEY_PREFIX: &[u8] = b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";
    let folder = Home::default();
    folder.write("signer.der", [P256_KEY_PREFIX, signer.point()].concat());
    let script = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2'
        $new -subj /CN=root -keyout root.key -out root.pem
        $new -subj /CN=leaf -keyout leaf.pem.key -out leaf.pem -CA root.pem -CAkey root.key \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
        openssl pkey -pubin -inform DER -in signer.der -out signer.pem";
    run(Command::new("sh").args(["-ec", script]).current_dir(folder.path())).ok();
    folder
}

fn start(folder: &Home, command: &[&str], config: impl Fn(u16) -> String) -> Rival {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let config = folder.write(&format!("{port}.conf"), config(port));
    let process =
        Process::start(Command::new(command[0]).args(&command[1..]).arg(config).current_dir(folder.path()));
    wait_until(command[0], || TcpStream::connect(("127.0.0.1", port)).is_ok());
    Rival { process, port }
}

pub fn nginx(folder: &Home, upstream: SocketAddr) -> Rival {
    start(folder, &["/usr/sbin/nginx", "-e", "stderr", "-p", ".", "-c"], |port| {
        format!(
            "user root; daemon off; master_process off; pid pid; events {{}}
             http {{
                 access_log access.log; keepalive_requests 1000000; client_body_buffer_size 128k;
                 client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
                 uwsgi_temp_path temp; scgi_temp_path temp;
                 upstream debugger {{ server {upstream}; keepalive 32; keepalive_requests 1000000; }}
                 server {{
                     listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.3;
                     ssl_certificate leaf.pem; ssl_certificate_key leaf.pem.key;
                     location / {{
                         proxy_pass http://debugger; proxy_http_version 1.1; proxy_set_header Connection '';
                         proxy_max_temp_file_size 0;
                     }}
                 }}
             }}"
        )
    })
}

pub fn haproxy(folder: &Home, upstream: SocketAddr) -> Rival {
    start(folder, &["/usr/sbin/haproxy", "-db", "-f"], |port| {
        format!(
            "global\n nbthread 1\n maxconn 256
             defaults\n mode http\n timeout connect 5s\n timeout client 60s\n timeout server 60s
             listen gate\n bind 127.0.0.1:{port} ssl crt leaf.pem
             http-request deny unless {{ http_auth_bearer,jwt_verify(\"ES256\",\"signer.pem\") -m int 1 }}
             http-reuse always\n server debugger {upstream}\n"
        )
    })
}
