//! The JSON-RPC messages in an HTTP reply, which is one JSON object or a stream of events.
//!
//! The events are split here and not by a crate, because their data need not be UTF-8.

use bytes::{Bytes, BytesMut};
use http::header;

use super::{LARGEST_REPLY, PeerMessage, Reply, TooLong};

pub struct Messages {
    reply: Reply,
    is_stream: bool,
    unread: BytesMut,
    /// How much of `unread` is known to hold no line break.
    scanned: usize,
    data: Vec<u8>,
    name: String,
}

impl Messages {
    pub fn new(reply: Reply) -> Self {
        let media_type =
            reply.head.headers.get(header::CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        let is_stream =
            media_type.get(..17).is_some_and(|start| start.eq_ignore_ascii_case(b"text/event-stream"));
        Self { reply, is_stream, unread: BytesMut::new(), scanned: 0, data: Vec::new(), name: String::new() }
    }

    pub fn is_stream(&self) -> bool {
        self.is_stream
    }

    pub async fn next(&mut self) -> Result<Option<PeerMessage>, String> {
        let parse =
            |text| PeerMessage::parse(&text).map_err(|cause| format!("the reply is not JSON-RPC: {cause}"));
        self.next_text().await?.map(parse).transpose()
    }

    pub async fn next_text(&mut self) -> Result<Option<Bytes>, String> {
        Ok(if self.is_stream {
            loop {
                match self.next_event().await? {
                    // Servers also send `endpoint` and `ping`.
                    Some((name, _)) if !matches!(name.as_str(), "" | "message") => {}
                    event => break event.map(|(_, data)| data),
                }
            }
        } else {
            Some(self.reply.bytes(LARGEST_REPLY).await?).filter(|body| !body.is_empty())
        })
    }

    /// Reads to the end in the background, so that the connection can serve again.
    pub fn finish(mut self) {
        if self.is_stream {
            let drain = async move { self.reply.bytes(1024).await };
            tokio::spawn(tokio::time::timeout(std::time::Duration::from_secs(1), drain));
        }
    }

    /// An event's name and data.
    pub async fn next_event(&mut self) -> Result<Option<(String, Bytes)>, String> {
        while let Some(line) = self.next_line().await? {
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii_end();
            if let Some(data) = line.strip_prefix(b"data:") {
                self.data.extend_from_slice(data.strip_prefix(b" ").unwrap_or(data));
                self.data.push(b'\n');
            } else if let Some(name) = line.strip_prefix(b"event:") {
                self.name = String::from_utf8_lossy(name).trim().to_owned();
            } else if line.is_empty() {
                let name = std::mem::take(&mut self.name);
                let data = Bytes::from(std::mem::take(&mut self.data));
                // A stream may open with an empty event, to hand out its id.
                if !data.trim_ascii().is_empty() {
                    return Ok(Some((name, data)));
                }
            }
        }
        Ok(None)
    }

    async fn next_line(&mut self) -> Result<Option<BytesMut>, String> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread[self.scanned..]) {
                let end = std::mem::take(&mut self.scanned) + end;
                return Ok(Some(self.unread.split_to(end + 1)));
            }
            self.scanned = self.unread.len();
            if self.unread.len() + self.data.len() > LARGEST_REPLY {
                return Err(TooLong(LARGEST_REPLY).to_string());
            }
            let Some(chunk) = self.reply.chunk().await? else { return Ok(None) };
            self.unread.extend_from_slice(&chunk);
        }
    }
}
