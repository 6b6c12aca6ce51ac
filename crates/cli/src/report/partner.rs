//! Whoever runs the waiting half of each step: the listening host, or this one.

use std::time::Duration;

use ferrywire::split_address;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::document::Report;
use super::process::{Ending, Process};
use super::steps::Server;
use crate::Failure;

/// How long a server may outlast its client.
const LINGER: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
enum Order {
    /// The reply is its TCP port.
    Start(Server),
    /// The reply is its ending.
    Collect,
    /// There is no reply.
    Finish(Box<Report>),
}

pub struct Partner {
    pub host: String,
    /// `None` on one host.
    channel: Option<Channel>,
    /// The server that runs on this host.
    running: Option<Process>,
}

impl Partner {
    pub fn here() -> Self {
        Self::on("127.0.0.1".into())
    }

    fn on(host: String) -> Self {
        Self { host, channel: None, running: None }
    }

    pub fn at(address: &str) -> Result<Self, Failure> {
        let (host, _) = split_address(address)?;
        Ok(Self { host, channel: Some(Channel::connect(address)?), running: None })
    }

    pub fn is_here(&self) -> bool {
        self.channel.is_none()
    }

    /// Starts a server in place of any other, and gives its TCP port.
    pub fn start(&mut self, server: Server) -> Result<u16, Failure> {
        if let Some(channel) = &self.channel {
            return ask(channel, &Order::Start(server));
        }
        self.running = None;
        let (process, port) = server.start(&self.host)?;
        self.running = Some(process);
        Ok(port)
    }

    pub fn collect(&mut self) -> Result<Ending, Failure> {
        match &self.channel {
            Some(channel) => ask(channel, &Order::Collect),
            None => (self.running.take().map(|process| process.finish(Some(LINGER))))
                .ok_or_else(|| Failure::failed("nothing was started")),
        }
    }

    pub fn finish(self, report: &Report) {
        if let Some(channel) = self.channel {
            // The listener may leave before it acknowledges this, and the report stands either way.
            let _ = channel.say(&Order::Finish(Box::new(report.clone())));
        }
    }
}

fn ask<T: DeserializeOwned>(channel: &Channel, order: &Order) -> Result<T, Failure> {
    channel.say(order)?;
    let reply: Result<T, String> = channel.hear()?;
    reply.map_err(|cause| Failure::failed(format!("on the listening host: {cause}")))
}

/// Follows the orders of the first host that connects, and gives its report.
pub fn serve(address: &str) -> Result<Report, Failure> {
    let mut here = Partner::on(split_address(address)?.0);
    let channel = Channel::accept(address)?;
    let in_words = |failure: Failure| failure.to_string();
    loop {
        match channel.hear()? {
            Order::Start(server) => channel.say(&here.start(server).map_err(in_words))?,
            Order::Collect => channel.say(&here.collect().map_err(in_words))?,
            Order::Finish(report) => return Ok(*report),
        }
    }
}
