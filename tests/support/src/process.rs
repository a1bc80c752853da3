//! Child processes whose output can be read while they run.

use std::{
    io::{Read, Write},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
};

use crate::{PATIENCE, Value, assert_has, wait_for};

/// The binary that cargo built beside this test.
pub fn breakgate() -> PathBuf {
    let test = std::env::current_exe().unwrap();
    test.ancestors().nth(2).unwrap().join(format!("breakgate{}", std::env::consts::EXE_SUFFIX))
}

pub struct Process {
    child: Child,
    streams: [Arc<Mutex<Vec<u8>>>; 2],
    readers: Vec<JoinHandle<()>>,
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Wine now and then fails to create a process, with this code.
        const INTERNAL_ERROR: i32 = 1359;
        let spawned = command.spawn().or_else(|error| {
            if error.raw_os_error() == Some(INTERNAL_ERROR) { command.spawn() } else { Err(error) }
        });
        let mut child = spawned.unwrap_or_else(|error| panic!("{command:?} did not start: {error}"));
        let pipes: [Box<dyn Read + Send>; 2] =
            [Box::new(child.stdout.take().unwrap()), Box::new(child.stderr.take().unwrap())];
        let streams: [Arc<Mutex<Vec<u8>>>; 2] = Default::default();
        let collect = |(mut pipe, stream): (Box<dyn Read + Send>, Arc<Mutex<Vec<u8>>>)| {
            thread::spawn(move || {
                let mut chunk = [0; 16384];
                while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                    stream.lock().unwrap().extend_from_slice(&chunk[..length]);
                }
            })
        };
        Self { child, readers: pipes.into_iter().zip(streams.clone()).map(collect).collect(), streams }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.streams[0].lock().unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.streams[1].lock().unwrap()).into_owned()
    }

    pub fn output(&self) -> String {
        self.stdout() + &self.stderr()
    }

    /// The rest of the first whole line of output that has `part`.
    #[track_caller]
    pub fn wait_for_line(&self, part: &str) -> String {
        let start = std::time::Instant::now();
        loop {
            let rest =
                |text: String| Some(text.split_once(part)?.1.split_once('\n')?.0.trim_end().to_owned());
            if let Some(rest) = rest(self.stdout()).or_else(|| rest(self.stderr())) {
                return rest;
            }
            let has_ended = self.readers.iter().all(JoinHandle::is_finished) && !self.output().contains(part);
            assert!(!has_ended && start.elapsed() < PATIENCE, "no {part:?} in: {}", self.output());
            thread::sleep(std::time::Duration::from_millis(10));
        }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.child.stdin.as_mut().unwrap().write_all(bytes).unwrap();
    }

    /// Closes its input, and waits for its end.
    #[track_caller]
    pub fn finish(&mut self) -> Finished {
        self.child.stdin.take();
        let status = wait_for("a process to end", || self.child.try_wait().unwrap());
        crate::wait_until("its output to end", || self.readers.iter().all(JoinHandle::is_finished));
        Finished { status, stdout: self.stdout(), stderr: self.stderr() }
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// `name` is as `kill` takes it. Ctrl-C is `INT`.
    #[cfg(unix)]
    pub fn signal(&self, name: &str) {
        run(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.id())])).ok();
    }

    #[cfg(unix)]
    pub fn terminate(&mut self) -> Finished {
        self.signal("TERM");
        self.finish()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("--- output of process {} ---\n{:.4000}", self.id(), self.output());
        }
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Process::start(command).finish()
}

impl Finished {
    /// Its standard output, if it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.status.success(), "{}\n{}{}", self.status, self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn fails_with(self, cause: &str) -> String {
        let output = self.stdout + &self.stderr;
        assert!(!self.status.success(), "it succeeded: {output}");
        assert_has(&output, cause);
        output
    }
}
