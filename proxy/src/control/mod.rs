//! How an operator's command reaches a running gate: a Unix socket or a named
//! pipe that only the owner can use. Never TCP, which the debugged program and a tunnel could reach.

mod messages;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod platform;

use std::{
    fs::{File, TryLockError},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
pub use messages::{AgentStatus, Command, Pending, Reply, Status, UpstreamStatus};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    time::{sleep, timeout},
};

use crate::home::{Home, private_file, write_private};

const ANSWER_TIME: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

fn lock_file(home: &Home) -> Result<File> {
    Ok(private_file().write(true).open(home.gate_dir()?.join("serve.lock"))?)
}

fn address_file(home: &Home) -> Result<PathBuf> {
    Ok(home.gate_dir()?.join("control"))
}

/// The gate's end. While it lives, no second gate can use the same state.
pub struct Channel {
    listener: platform::Listener,
    _lock: File,
}

impl Channel {
    /// Comes before the state is read. So a command either finds this gate, or wrote before it read.
    pub async fn open(home: &Home) -> Result<Self> {
        let lock = lock_file(home)?;
        // A command holds the lock for an instant, to see whether a gate runs.
        let mut tries = 0..25;
        while let Err(error) = lock.try_lock() {
            match (error, tries.next()) {
                (TryLockError::WouldBlock, Some(_)) => sleep(RETRY_PAUSE).await,
                (TryLockError::WouldBlock, None) => bail!(
                    "another gate is running on the state in {}; stop it, or give this one its own BREAKGATE_HOME",
                    home.path().display()
                ),
                (TryLockError::Error(error), _) => {
                    return Err(error).context("the state folder can't be locked");
                }
            }
        }
        let (listener, address) =
            platform::Listener::bind(&home.gate_dir()?).context("the control channel can't be opened")?;
        write_private(&address_file(home)?, address.as_bytes())?;
        Ok(Self { listener, _lock: lock })
    }

    pub async fn serve(&mut self, obey: impl Fn(Command) -> Reply) -> ! {
        loop {
            let answer = async |stream| {
                let mut stream = BufReader::new(stream);
                let mut request = String::new();
                (&mut stream).take(1024).read_line(&mut request).await?;
                let reply = serde_json::from_str(&request)
                    .map_or_else(|_| Err("the gate is of another version".into()), &obey);
                // The streams that the change ends get their turn before the command is told.
                tokio::task::yield_now().await;
                stream.write_all((serde_json::to_string(&reply)? + "\n").as_bytes()).await
            };
            match self.listener.accept().await {
                Ok(stream) => drop(timeout(Duration::from_secs(1), answer(stream)).await),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    }
}

async fn exchange(home: &Home, command: &Command) -> Result<Reply> {
    let address = std::fs::read_to_string(address_file(home)?)?;
    let (mut stream, mut reply) = (BufReader::new(platform::connect(&address).await?), String::new());
    stream.write_all((serde_json::to_string(command)? + "\n").as_bytes()).await?;
    stream.read_line(&mut reply).await?;
    Ok(serde_json::from_str(&reply)?)
}

/// For a command that needs a running gate.
pub async fn ask(home: &Home, command: &Command) -> Result<Option<Status>> {
    ensure!(
        is_running(home)?,
        "no gate is running on the state in {}; start one with: breakgate serve",
        home.path().display()
    );
    let reply = timeout(ANSWER_TIME, exchange(home, command)).await.unwrap_or_else(|late| Err(late.into()));
    reply.context("the gate did not answer; try again")?.map_err(|cause| anyhow!(cause))
}

pub async fn status(home: &Home) -> Result<Status> {
    ask(home, &Command::Status).await?.context("the gate is of another version")
}

/// Returns once a running gate, if there is one, has put the stored state in force.
pub async fn put_in_force(home: &Home) -> Result<()> {
    let keep_asking = async {
        // It may be starting or stopping.
        while is_running(home)? {
            match exchange(home, &Command::Reload).await {
                Ok(Ok(_)) => break,
                Ok(Err(cause)) => bail!(cause),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
        Ok(())
    };
    let outcome = timeout(ANSWER_TIME, keep_asking).await.unwrap_or_else(|_| bail!("it did not answer"));
    outcome.context("the change is stored, but the running gate has not confirmed it; restart the gate")
}

pub fn is_running(home: &Home) -> Result<bool> {
    match lock_file(home)?.try_lock_shared() {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}
