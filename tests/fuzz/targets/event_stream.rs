//! A stream of events, or of lines: where the network cuts it makes no difference.

use bytes::Bytes;
use futures_util::stream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    runtime::{Builder, Runtime},
};
use tokio_util::io::StreamReader;

use super::{assert_is_one_json_line, choice, upstream_reply::write};
use crate::wire::{Lines, Messages, send_once};

const LONGEST_LINE: usize = 48;

thread_local! {
    static RUNTIME: Runtime = Builder::new_current_thread().build().expect("it needs nothing of the system");
}

pub fn check(input: &[u8]) -> bool {
    let pieces: Vec<_> = input.chunks(1 + choice(input) % 24).collect();
    let run = async {
        let expected_lines = input
            .split(|byte| *byte == b'\n')
            .map(|line| (line.len() <= LONGEST_LINE).then(|| Bytes::copy_from_slice(line)))
            .filter(|line| !line.as_ref().is_some_and(|line| line.trim_ascii().is_empty()));
        assert_eq!(lines(&pieces).await, expected_lines.collect::<Vec<_>>());

        let whole = messages(&[input]).await;
        assert_eq!(messages(&pieces).await, whole);

        let valid: Vec<_> = whole.into_iter().flatten().collect();
        valid.iter().for_each(|message| assert_is_one_json_line(message));
        let resent: Vec<_> = valid.iter().flat_map(|message| [b"data: ", &message[..], b"\n\n"]).collect();
        assert_eq!(messages(&resent).await.iter().flatten().count(), valid.len());
        !valid.is_empty()
    };
    RUNTIME.with(|runtime| runtime.block_on(run))
}

/// `None` stands for a line that is too long.
async fn lines(pieces: &[&[u8]]) -> Vec<Option<Bytes>> {
    let reader = StreamReader::new(stream::iter(pieces.iter().copied().map(std::io::Result::Ok)));
    let (mut lines, mut found) = (Lines::new(reader, LONGEST_LINE), Vec::new());
    while let Some(line) = lines.next().await {
        found.push(line.ok());
    }
    found
}

/// The messages in an HTTP reply that has a chunk for each piece. The connection is a pipe in memory.
async fn messages(pieces: &[&[u8]]) -> Vec<Result<Bytes, String>> {
    let mut sent =
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n".to_vec();
    for piece in pieces.iter().filter(|piece| !piece.is_empty()).chain([&&b""[..]]) {
        sent.extend([format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat());
    }
    let (ours, mut theirs) = tokio::io::duplex(sent.len());
    let serve = async {
        theirs.read_u8().await?;
        theirs.write_all(&sent).await
    };
    let (reply, served) = tokio::join!(send_once(ours, http::Request::default()), serve);
    served.expect("the pipe holds the whole reply");
    let (mut messages, mut found) = (Messages::new(reply.expect("the head is valid")), Vec::new());
    while let Some(message) = messages.next().await.transpose() {
        found.push(message.map(|message| write(&message)));
        assert!(found.len() < sent.len(), "the stream has no end");
    }
    found
}
