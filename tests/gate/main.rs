//! The real binary, from outside, against doubles. A file for each promise.
#![cfg(test)]

mod approvals;
mod audit;
mod code_flow;
mod config;
mod connect;
mod content;
mod demo;
mod doctor;
mod dpop;
mod enrolment;
mod evidence;
mod examples;
mod fallen_gate;
mod instances;
mod isolation;
mod judged_call;
mod listener;
mod nesting;
mod parsing;
mod policy;
mod policy_commands;
mod real_clients;
mod refresh;
mod revisions;
mod rotation;
mod sign_in_page;
mod tunnel;
mod upstreams;
mod x64dbg;
