//! A machine's state folder, and a gate that runs on one.

use std::{
    fs,
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
};

use reqwest::blocking::Client;
use tempfile::TempDir;

use crate::{
    Double, Mcp, Value, http,
    process::{Finished, Process, breakgate, run},
    wait_for,
};

pub struct Home {
    folder: TempDir,
    /// For every command run here.
    pub env: Vec<(String, String)>,
    /// A command that starts each of them.
    pub launcher: Vec<String>,
}

impl Default for Home {
    fn default() -> Self {
        // A developer's own keyring stays out of it.
        Self {
            folder: TempDir::new().unwrap(),
            env: vec![("BREAKGATE_NO_KEYRING".into(), "1".into())],
            launcher: Vec::new(),
        }
    }
}

impl Home {
    pub fn with_config(config: &str) -> Self {
        let home = Self::default();
        home.write("breakgate.toml", config);
        home
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path().join(name)).unwrap()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut words = self.launcher.iter().map(PathBuf::from).chain([breakgate()]);
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .args(arguments)
            .env("BREAKGATE_HOME", self.path())
            .envs(self.env.iter().cloned())
            .current_dir(self.path());
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Finished {
        run(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        self.run(&[&["--json"], arguments].concat()).json()
    }

    /// One member of a command's JSON.
    #[track_caller]
    pub fn text(&self, arguments: &[&str], member: &str) -> String {
        self.json(arguments)[member].as_str().unwrap().to_owned()
    }

    pub fn audit(&self) -> Vec<Value> {
        self.run(&["audit", "show", "--json"])
            .ok()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Waits for a record that has these members.
    #[track_caller]
    pub fn audited(&self, wanted: Value) -> Value {
        let fits =
            |record: &Value| wanted.as_object().unwrap().iter().all(|(key, value)| record[key] == *value);
        wait_for(&format!("the record {wanted}"), || self.audit().into_iter().find(fits))
    }
}

pub struct Gate {
    pub process: Process,
    pub home: Home,
    pub port: u16,
    pub url: String,
    /// Trusts the gate's authority and no other.
    pub client: Client,
    arguments: Vec<String>,
}

impl Deref for Gate {
    type Target = Home;

    fn deref(&self) -> &Home {
        &self.home
    }
}

impl Gate {
    /// The value of a member of the server's metadata.
    pub fn metadata(&self, host: &str, member: &str) -> Value {
        let request = self.client.get(format!("{}/.well-known/oauth-authorization-server", self.url));
        crate::Answer::of(request.header("host", host)).json()[member].clone()
    }

    /// Waits for a call that needs approval, and returns its id.
    #[track_caller]
    pub fn waiting_call(&self) -> String {
        wait_for("a call to wait", || Some(self.json(&["approvals"])[0]["id"].as_str()?.to_owned()))
    }

    /// A gate before one double, with more config above its table. Unless that says otherwise, a call that
    /// needs approval is pending at once.
    pub fn before(double: &Double, config: &str) -> Self {
        let wait = if config.contains("approval_wait") { "" } else { "approval_wait = \"0s\"" };
        Self::start(Home::with_config(&format!("{wait}\n{config}\n{}", double.table("debugger"))), &[])
    }

    #[track_caller]
    pub fn start(home: Home, arguments: &[&str]) -> Self {
        let (process, port) = serve(&home, 0, arguments);
        let client = http::client(&home.read("gate/ca.pem")).http1_only().build().unwrap();
        let arguments = arguments.iter().map(|argument| argument.to_string()).collect();
        Self { process, home, port, url: format!("https://127.0.0.1:{port}"), client, arguments }
    }

    /// Kills the gate if it runs, and starts it on the same port.
    pub fn restart(&mut self) {
        let arguments = self.arguments.clone();
        self.restart_with(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    }

    pub fn restart_with(&mut self, arguments: &[&str]) {
        self.process.kill();
        self.process = serve(&self.home, self.port, arguments).0;
        self.client = http::client(&self.read("gate/ca.pem")).http1_only().build().unwrap();
    }

    /// Rewrites the config, and waits until the gate has it.
    pub fn edit_config(&self, edit: impl FnOnce(String) -> String) {
        let reloads = || self.process.stderr().matches("is in force").count();
        let before = reloads();
        self.write("breakgate.toml", edit(self.read("breakgate.toml")));
        crate::wait_until("the edit to be in force", || reloads() > before);
    }

    pub fn with_token(&self, token: &str) -> Mcp {
        Mcp::new(self.client.clone(), format!("{}/mcp", self.url), format!("Bearer {token}"))
    }

    /// A client with a new Bearer token.
    pub fn bearer(&self, name: &str, role: &str) -> Mcp {
        self.with_token(&self.text(&["token", "issue", name, "--role", role], "access_token"))
    }

    /// Another machine, which has joined this gate.
    pub fn joined(&self, name: &str, role: &str) -> Home {
        let machine = Home::default();
        machine.run(&["join", &self.text(&["invite", name, "--role", role], "link")]).ok();
        machine
    }
}

#[track_caller]
fn serve(home: &Home, port: u16, arguments: &[&str]) -> (Process, u16) {
    let process = Process::start(
        &mut home.command(&[&["serve", "--listen", &format!("127.0.0.1:{port}")], arguments].concat()),
    );
    let port = process.wait_for_line("listens on 127.0.0.1:").split(',').next().unwrap().parse().unwrap();
    process.wait_for_line("Next, ");
    (process, port)
}
