//! ida-pro-mcp cuts a large result short, and links to the rest at an address that a remote agent can't
//! reach. The gate takes the link, and gives the agent that made the call the whole text, in pages.

use std::sync::Arc;

use breakgate_policy::{Json, ToolCall};
use bytes::Bytes;
use tokio::sync::OnceCell;

use super::{Visit, text_result};
use crate::{
    audit::Event,
    protocol::{OUTPUT_TOOL as TOOL, key},
    secret::random_id,
    text::cut,
    upstream::{Failure, View, tree},
};

const PAGE: usize = 40_000;
const BAD_OFFSET: &str = "`offset` must be 0, or the number that the last page gave.";

#[derive(Clone)]
pub struct Output {
    upstream: String,
    /// The tool that it came from, which the role must still have.
    tool: String,
    /// Its port and path on this machine. `None` if another gate keeps it.
    link: Option<(u16, String)>,
    /// Kept only for the output that was read last.
    text: std::sync::Weak<OnceCell<String>>,
}

pub fn definition() -> Json {
    let property =
        |kind: &str, about: &str| Json::object([("type", kind.into()), ("description", about.into())]);
    let properties = Json::object([
        ("output_id", property("string", "From the result that was cut short.")),
        ("offset", property("integer", "Where to go on, as the last page says. 0 at first.")),
    ]);
    Json::object([
        ("name", TOOL.into()),
        ("description", "Reads the whole text of a result that was cut short, a page at a time.".into()),
        (
            "inputSchema",
            Json::object([
                ("type", "object".into()),
                ("properties", properties),
                ("required", Json::Array(vec!["output_id".into()])),
            ]),
        ),
    ])
}

/// The port and path of a link, if it has the form that ida-pro-mcp gives it. Its host is never used.
fn read_link(link: &str) -> Option<(u16, String)> {
    let url = url::Url::parse(link).ok()?;
    let (id, extension) = url.path().strip_prefix("/output/")?.split_once('.')?;
    let is_plain = |part: &str| {
        !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    (is_plain(id) && is_plain(extension)).then_some((url.port_or_known_default()?, url.path().to_owned()))
}

impl Visit {
    /// Replaces the link in a result with the way to read it through the gate.
    pub(super) fn keep_output(&self, result: Bytes, view: &View, tool: &str) -> Result<Bytes, Failure> {
        let keep = |id: &str, link| {
            self.presence.outputs.insert(
                id,
                Output { upstream: view.name().into(), tool: tool.into(), link, text: Default::default() },
            )
        };
        // A link from a VM would lead to this machine's own ports, so only that gate's id counts.
        if view.config.is_gate() {
            let meta = memchr::memmem::find(&result, key::OUTPUT.as_bytes())
                .and_then(|_| tree(&result).ok()?.take("_meta"));
            meta.as_ref()
                .and_then(|meta| meta.get(key::OUTPUT)?.as_str())
                .filter(|id| id.len() <= 64)
                .inspect(|id| keep(id, None));
            return Ok(result);
        }
        if memchr::memmem::find(&result, b"\"download_url\"").is_none() {
            return Ok(result);
        }
        let mut edited = tree(&result)?;
        let mut meta = edited.take("_meta").unwrap_or_default();
        let Some(Json::String(link)) = meta.take("ida_mcp").and_then(|mut about| about.take("download_url"))
        else {
            return Ok(result);
        };
        let advice = match read_link(&link) {
            Some(link) => {
                let id = random_id();
                keep(&id, Some(link));
                edited.set("_meta", Json::object([(key::OUTPUT, id.as_str().into())]));
                format!("This result was cut short. For the whole text, call {TOOL} with output_id \"{id}\".")
            }
            None => "This result was cut short. Ask for less.".into(),
        };
        let mut content = edited.take("content").map_or_else(Vec::new, |content| content.items().to_vec());
        content
            .retain(|item| !item.get("text").and_then(Json::as_str).is_some_and(|text| text.contains(&link)));
        content.push(Json::object([("type", "text".into()), ("text", advice.into())]));
        edited.set("content", Json::Array(content));
        Ok(edited.to_vec().into())
    }

    pub(super) async fn read_output(&self, call: &ToolCall) -> Result<Bytes, String> {
        let id = call.arguments().get("output_id").and_then(Json::as_str).unwrap_or_default();
        let (output, catalog) = (self.presence.outputs.read(id, Output::clone), self.catalog());
        let source = |output: &Output| {
            catalog.served().find(|member| {
                member.view.name() == output.upstream && member.view.shows(&self.role, &output.tool)
            })
        };
        let (member, mut output) = output
            .and_then(|output| Some((source(&output)?, output)))
            .ok_or("There is no such output. Make the call again.")?;
        self.gate
            .audit
            .asked(Event::Call, &self.caller.agent, TOOL, call.arguments(), Ok(&output.upstream))
            .map_err(|error| error.to_string())?;

        let offset = call
            .arguments()
            .get("offset")
            .filter(|offset| **offset != Json::Null)
            .map_or(Some(0), Json::as_integer);
        let offset = offset.and_then(|offset| usize::try_from(offset).ok()).ok_or(BAD_OFFSET)?;
        let Some((port, path)) = &output.link else {
            let page = async {
                member.upstream.session(Some(&self.tenant())).await?.read_output(id, offset as u64).await
            };
            return member
                .view
                .in_time(page)
                .await
                .map_err(|failure| failure.for_agent(member.view.name()))
                .flatten()
                .map_err(|error| error.message);
        };
        let cell = output.text.upgrade().unwrap_or_default();
        let download = async || {
            let bytes = member.view.in_time(member.upstream.download(*port, path)).await;
            bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        };
        let text = cell
            .get_or_try_init(download)
            .await
            .map_err(|failure| failure.for_agent(member.view.name()).message)?;
        if !text.is_char_boundary(offset) {
            return Err(BAD_OFFSET.into());
        }
        let page = cut(&text[offset..], PAGE);
        let next = offset + page.len();
        let is_last = next == text.len();
        let footer = if is_last {
            "That is the end.".into()
        } else {
            format!("{next} of {} bytes so far. Go on with offset {next}.", text.len())
        };
        let item = |text: &str| Json::object([("type", "text".into()), ("text", text.into())]);
        let result =
            Json::object([("content", Json::Array(vec![item(page), item(&footer)]))]).to_vec().into();

        output.text = Arc::downgrade(&cell);
        self.presence.outputs.insert(id, output);
        *self.presence.last_output.lock() = Some(cell).filter(|_| !is_last);
        Ok(result)
    }

    pub(super) async fn answer_output(&self, call: &ToolCall) -> Bytes {
        self.read_output(call).await.unwrap_or_else(|cause| {
            let _ =
                self.gate.audit.asked(Event::Call, &self.caller.agent, TOOL, call.arguments(), Err(&cause));
            text_result(&cause, true)
        })
    }
}
