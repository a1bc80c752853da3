//! A message a line: a stdio server as a child process, or LLDB's raw socket.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
    time::timeout,
};

use super::{Failure, inbox::Inbox};
use crate::{
    config::ChildEndpoint,
    process::{Child, Pipes},
    text::{cut, printable},
    wire::{LARGEST_REPLY, Lines},
};

/// How long a child has to end by itself once its input is closed.
pub const EXIT_TIME: Duration = Duration::from_millis(500);

/// The other side is closed when this is dropped. Lines go through a task, so that a cancelled call
/// can't leave half of one in the pipe.
pub struct LineLink(mpsc::Sender<Bytes>);

impl LineLink {
    pub fn child(
        endpoint: &ChildEndpoint,
        secret_variables: &[String],
        inbox: Arc<Inbox>,
    ) -> Result<Self, Failure> {
        let started = Child::start(&endpoint.program, secret_variables, |command| {
            command.args(&endpoint.arguments).envs(&endpoint.env).current_dir(&endpoint.working_dir);
        });
        let (mut child, Pipes { stdin, stdout, stderr }) = started.map_err(|error| {
            let program = endpoint.program.display();
            Failure::Down(format!(
                "{program} can't be started: {error}. Check that it is installed and on the gate's PATH"
            ))
        })?;
        let (input, queued) = mpsc::channel(64);
        let (in_use, last_words) = (input.downgrade(), tokio::spawn(last_line(stderr)));
        tokio::spawn(async move {
            converse(stdout, stdin, queued, &inbox).await;
            let (has_failed, waiting) = (in_use.upgrade().is_some(), inbox.close());
            let status = timeout(EXIT_TIME, child.wait()).await;
            drop(child);
            if has_failed {
                let status = status
                    .ok()
                    .and_then(Result::ok)
                    .map_or("it was killed".into(), |status| status.to_string());
                let words =
                    timeout(EXIT_TIME, last_words).await.ok().and_then(Result::ok).unwrap_or_default();
                tracing::warn!("a process of {} ended ({status}). Its last output: {words}", inbox.upstream);
                waiting.fail(&format!("its process ended ({status}); the gate's log has its last output"));
            }
        });
        Ok(Self(input))
    }

    pub fn socket(stream: TcpStream, inbox: Arc<Inbox>) -> Self {
        let ((input, queued), (reader, writer)) = (mpsc::channel(64), stream.into_split());
        tokio::spawn(async move {
            converse(reader, writer, queued, &inbox).await;
            inbox.close().fail("it closed the connection");
        });
        Self(input)
    }

    pub async fn tell(&self, body: Bytes) -> Result<(), Failure> {
        self.0.send(body).await.map_err(|_| Failure::SessionGone)
    }
}

/// Until either side has had enough.
async fn converse(
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    mut queued: mpsc::Receiver<Bytes>,
    inbox: &Inbox,
) {
    let write = async {
        while let Some(message) = queued.recv().await {
            writer.write_all(&[&message[..], b"\n"].concat()).await?;
            writer.flush().await?;
        }
        std::io::Result::Ok(())
    };
    let read = async {
        let mut lines = Lines::new(reader, LARGEST_REPLY);
        while let Some(line) = lines.next().await {
            match line {
                Ok(line) => inbox.receive_text(&line).await,
                // There is no telling whose response it was.
                Err(too_long) => inbox.take_waiting().fail(&too_long.to_string()),
            }
        }
    };
    tokio::select! { _ = write => {}, () = read => {} }
}

async fn last_line(stderr: impl AsyncRead + Unpin) -> String {
    let (mut lines, mut last) = (Lines::new(stderr, 64 * 1024), "(none)".to_owned());
    while let Some(line) = lines.next().await {
        if let Ok(line) = line {
            last = printable(cut(String::from_utf8_lossy(&line).trim(), 500));
            tracing::debug!("a child says: {last}");
        }
    }
    last
}
