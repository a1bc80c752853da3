//! How `watch` looks.

use ratatui::{
    Frame,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    style::{Color, Style, Stylize},
    text::{Line, Text},
    widgets::{Block, Borders, List, ListState},
};
use unicode_width::UnicodeWidthChar;

use super::{ALLOWANCE, Page, Review, Target, View};
use crate::{
    clock::{self, MINUTE},
    text::{cut, printable},
};

/// Breaks text at the screen's edge. Unlike a word wrap, it keeps every character.
fn wrap(text: &str, width: u16) -> Vec<String> {
    let (mut lines, mut used) = (Vec::<String>::new(), 0);
    for c in printable(text).chars() {
        let columns = c.width().unwrap_or(1).max(1);
        match lines.last_mut().filter(|_| used + columns <= width.into()) {
            Some(line) => line.push(c),
            None => (_, used) = (lines.push(c.into()), 0),
        }
        used += columns;
    }
    lines
}

/// One row, which ends in `…` if it is cut.
fn row(text: &str, width: u16, colour: Color) -> Line<'static> {
    let mut lines = wrap(cut(text, 4 * usize::from(width)), width.saturating_sub(1)).into_iter();
    Line::from(lines.next().unwrap_or_default() + lines.next().map_or("", |_| "…")).fg(colour)
}

/// A name in a column of its own.
fn cell(text: &str, width: u16) -> String {
    format!("{:1$}", row(text, width, Color::Reset).to_string(), usize::from(width))
}

/// Where a delegate's name is cut, its own part stays, so that it doesn't pass for its parent.
fn agent_cell(name: &str, width: u16) -> String {
    match name.rsplit_once('/').filter(|_| name.len() >= width.into()) {
        Some((_, own)) => cell(&format!("…/{own}"), width),
        None => cell(name, width),
    }
}

impl View {
    pub(super) fn draw(&mut self, frame: &mut Frame<'_>) {
        let [top, body, message, keys] =
            Layout::vertical([Length(1), Fill(1), Length(1), Length(1)]).areas(frame.area());
        let (state, colour) = match &self.status.fault {
            Some(fault) => (format!("NOT SERVING: {fault}"), Color::Red),
            None if self.status.is_paused => (format!("PAUSED  {}", self.status.url), Color::Yellow),
            None => (self.status.url.clone(), Color::Reset),
        };
        frame.render_widget(row(&format!("breakgate  {state}"), top.width, colour).bold(), top);
        frame.render_widget(row(&self.message, message.width, Color::Cyan), message);
        let help = match &mut self.page {
            Page::Review(review) => {
                let still_waits = self.status.pending.iter().any(|call| call.id == review.call.id);
                let help = review.draw(frame, body);
                if still_waits { help } else { "This call no longer waits.  Esc back".into() }
            }
            Page::Revoking(name) => {
                let help = format!("Revoke {name} for good?  y yes  any other key no");
                self.draw_overview(frame, body);
                help
            }
            Page::Overview => {
                self.draw_overview(frame, body);
                let pause = if self.status.is_paused { "resume" } else { "pause" };
                format!("↑↓ choose  a review and approve  d deny  r revoke  p {pause} all  q quit")
            }
        };
        frame.render_widget(row(&help, keys.width, Color::Reset).reversed(), keys);
    }

    fn draw_overview(&self, frame: &mut Frame<'_>, area: Rect) {
        let (status, now, width) = (&self.status, clock::now(), area.width.saturating_sub(2));
        let upstreams = status.upstreams.iter().map(|upstream| {
            let (word, colour) = if upstream.is_up { ("up", Color::Green) } else { ("DOWN", Color::Red) };
            (row(&format!("{word:5} {}: {}", upstream.name, upstream.state), width, colour), None)
        });
        let pending = status.pending.iter().map(|call| {
            let left = (call.lapses_at - now).max(0);
            let text = format!(
                "{left:3} s {} {:8} {} {}",
                agent_cell(&call.agent, 10),
                call.class.name(),
                call.tool,
                call.arguments
            );
            (row(&text, width, Color::Yellow), Some(Target::Call(call.id.clone())))
        });
        let agents = status.agents.iter().map(|agent| {
            let activity = match (agent.requests_underway, agent.last_seen) {
                (0, None) => "not connected".into(),
                (0, Some(seen)) => format!("seen {} ago", clock::roughly(now - seen)),
                (count, _) => format!("{count} under way"),
            };
            let kind = if agent.is_key_bound { "key" } else { "bearer" };
            let text =
                format!("{} {} {kind:7} {activity}", agent_cell(&agent.name, 16), cell(&agent.role, 10));
            (row(&text, width, Color::Reset), Some(Target::Agent(agent.name.clone())))
        });
        let lists: [(_, Vec<_>); 3] = [
            ("Debuggers", upstreams.collect()),
            ("Waiting for you", pending.collect()),
            ("Agents", agents.collect()),
        ];
        let tallest = (area.height / 6).max(1);
        let heights = lists.each_ref().map(|(_, rows)| Length(1 + (rows.len() as u16).clamp(1, tallest)));
        let areas = Layout::vertical(heights.into_iter().chain([Fill(1)])).split(area);
        let titled = |title: String| Block::new().borders(Borders::TOP).title(format!("─ {title} "));
        for ((title, rows), area) in lists.into_iter().zip(areas.iter()) {
            let chosen = rows.iter().position(|(_, target)| target.is_some() && *target == self.cursor);
            let block = titled(format!("{title} ({})", rows.len()));
            let list = List::new(rows.into_iter().map(|(line, _)| line)).block(block);
            let list =
                list.highlight_symbol("> ").highlight_spacing(ratatui::widgets::HighlightSpacing::Always);
            let mut state = ListState::default().with_selected(chosen);
            frame.render_stateful_widget(list.highlight_style(Style::new().reversed()), *area, &mut state);
        }

        let records = self.records.iter().rev().map(|(entry, ending)| {
            let decision = entry.decision.as_deref().unwrap_or("");
            let colour = [("deny", Color::Red), ("ask", Color::Yellow)]
                .into_iter()
                .find(|(name, _)| *name == decision);
            let is_running = entry.event == "call" && decision == "allow" && entry.rule.is_some();
            let outcome = ending.as_deref().or(entry.reason.as_deref()).unwrap_or(if is_running {
                "running"
            } else {
                ""
            });
            let text = format!(
                "{} {} {decision:5} {} {outcome}  {}",
                entry.time.get(11..19).unwrap_or(""),
                agent_cell(entry.agent.as_deref().unwrap_or("-"), area.width / 10),
                cell(entry.what(), area.width / 5 + 2),
                entry.arguments().filter(|arguments| arguments != "{}").unwrap_or_default()
            );
            row(&text, area.width, colour.map_or(Color::Reset, |(_, colour)| colour))
        });
        let newest = List::new(records.take(areas[3].height.into()));
        frame.render_widget(newest.block(titled("Calls, newest first (UTC)".into())), areas[3]);
    }
}

impl Review {
    /// Returns the keys that apply.
    fn draw(&mut self, frame: &mut Frame<'_>, area: Rect) -> String {
        let heading: Vec<_> = self.call.heading().iter().flat_map(|line| wrap(line, area.width)).collect();
        let [top, rest] = Layout::vertical([Length(heading.len() as u16), Fill(1)]).areas(area);
        frame.render_widget(Text::from_iter(heading).bold(), top);
        let lines = wrap(&self.call.arguments, rest.width);
        self.height = rest.height.into();
        self.first_line = self.first_line.min(lines.len().saturating_sub(self.height));
        let below = lines.len().saturating_sub(self.first_line + self.height);
        self.has_seen_end |= below == 0 && self.height > 0;
        frame.render_widget(Text::from_iter(lines.into_iter().skip(self.first_line).take(self.height)), rest);
        let hidden = match (self.first_line, below) {
            (0, 0) => String::new(),
            (above, below) => format!("{above} lines above, {below} below.  "),
        };
        match (self.has_seen_end, self.call.can_be_allowed_for_a_while()) {
            (false, _) => format!("{hidden}Space reads on  d deny  Esc back"),
            (true, false) => format!("{hidden}y approve  d deny  Esc back"),
            (true, true) => {
                format!("{hidden}y approve  t allow {} min  d deny  Esc back", ALLOWANCE / MINUTE)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::agent_cell;

    #[test]
    fn a_delegate_is_not_cut_down_to_its_parent() {
        assert_eq!(agent_cell("long-named-agent/helper", 10), "…/helper  ");
        assert_eq!(agent_cell("ann/bob", 10), "ann/bob   ");
    }
}
