//! Bounded room that no one can keep others out of.
//!
//! Refusing newcomers when it is full would let one crowd shut all others out. So a newcomer always gets a place,
//! and the source that has the most loses its oldest. Strangers have one lobby, and agents another.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub struct Lobby {
    capacity: usize,
    places: Mutex<Places>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Source {
    Address(IpAddr),
    /// An agent, with its delegates.
    Account(String),
}

/// Tells a place's holder that it is lost.
type TurnOut = oneshot::Sender<Source>;

#[derive(Default)]
struct Places {
    by_source: HashMap<Source, BTreeMap<u64, TurnOut>>,
    taken: usize,
    last_number: u64,
}

/// It is given up when dropped.
pub struct Place {
    lobby: Arc<Lobby>,
    source: Source,
    number: u64,
}

impl Places {
    fn remove(&mut self, source: &Source, number: u64) -> Option<TurnOut> {
        let own = self.by_source.get_mut(source)?;
        let place = own.remove(&number)?;
        if own.is_empty() {
            self.by_source.remove(source);
        }
        self.taken -= 1;
        Some(place)
    }

    fn turn_one_out(&mut self) -> Option<()> {
        let oldest =
            self.by_source.iter().filter_map(|(source, own)| Some((own.len(), *own.keys().next()?, source)));
        let (_, number, source) =
            oldest.max_by_key(|(count, number, _)| (*count, std::cmp::Reverse(*number)))?;
        let source = source.clone();
        self.remove(&source, number)?.send(source).ok()
    }
}

impl Lobby {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, places: Mutex::default() })
    }

    /// The receiver gets its message if the place is lost.
    pub fn enter(self: &Arc<Self>, address: IpAddr) -> (Place, oneshot::Receiver<Source>) {
        let source = match address.to_canonical() {
            // One machine can have a whole /64.
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            v4 => v4,
        };
        let (turn_out, lost) = oneshot::channel();
        (self.seat(Source::Address(source), turn_out), lost)
    }

    fn seat(self: &Arc<Self>, source: Source, turn_out: TurnOut) -> Place {
        let mut places = self.places.lock();
        if places.taken >= self.capacity {
            places.turn_one_out();
        }
        (places.taken, places.last_number) = (places.taken + 1, places.last_number + 1);
        let number = places.last_number;
        places.by_source.entry(source.clone()).or_default().insert(number, turn_out);
        Place { lobby: self.clone(), source, number }
    }
}

impl Place {
    /// A connection counts for the first agent that uses it.
    pub fn move_to(&mut self, agents: &Arc<Lobby>, account: &str) {
        if let Source::Account(_) = self.source {
            return;
        }
        let left = self.lobby.places.lock().remove(&self.source, self.number);
        if let Some(turn_out) = left {
            *self = agents.seat(Source::Account(account.to_owned()), turn_out);
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.lobby.places.lock().remove(&self.source, self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::Lobby;

    #[test]
    fn a_crowd_from_one_network_turns_out_only_its_own() {
        let lobby = Lobby::new(4);
        let mut agent = lobby.enter([192, 0, 2, 1].into());
        let mut crowd: Vec<_> =
            (0..10).map(|host| lobby.enter([0x2001, 0xdb8, 0, 0, 0, 0, 0, host].into())).collect();
        assert!(agent.1.try_recv().is_err());
        let lost: Vec<_> = crowd.iter_mut().map(|(_, lost)| lost.try_recv().is_ok()).collect();
        assert_eq!(lost, [[true; 7].as_slice(), &[false; 3]].concat());
    }
}
