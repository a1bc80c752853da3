//! Room for those who have proved nothing yet.
//!
//! Refusing newcomers when it is full would let strangers shut agents out. So a newcomer always gets a place,
//! and the address that has the most loses its oldest. An agent needs its place only until its first request.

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

#[derive(Default)]
struct Places {
    by_source: HashMap<IpAddr, BTreeMap<u64, oneshot::Sender<()>>>,
    taken: usize,
    last_number: u64,
}

/// It is given up when dropped.
pub struct Place {
    lobby: Arc<Lobby>,
    source: IpAddr,
    number: u64,
}

impl Places {
    fn remove(&mut self, source: IpAddr, number: u64) -> Option<oneshot::Sender<()>> {
        let own = self.by_source.get_mut(&source)?;
        let place = own.remove(&number)?;
        if own.is_empty() {
            self.by_source.remove(&source);
        }
        self.taken -= 1;
        Some(place)
    }

    fn turn_one_out(&mut self) -> Option<()> {
        let oldest =
            self.by_source.iter().filter_map(|(source, own)| Some((own.len(), *own.keys().next()?, *source)));
        let (_, number, source) =
            oldest.max_by_key(|(count, number, _)| (*count, std::cmp::Reverse(*number)))?;
        self.remove(source, number)?.send(()).ok()
    }
}

impl Lobby {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, places: Mutex::default() })
    }

    /// The receiver gets its message if the place is lost.
    pub fn enter(self: &Arc<Self>, address: IpAddr) -> (Place, oneshot::Receiver<()>) {
        let source = match address.to_canonical() {
            // One machine can have a whole /64.
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            v4 => v4,
        };
        let (mut places, (turn_out, lost)) = (self.places.lock(), oneshot::channel());
        if places.taken >= self.capacity {
            places.turn_one_out();
        }
        (places.taken, places.last_number) = (places.taken + 1, places.last_number + 1);
        let number = places.last_number;
        places.by_source.entry(source).or_default().insert(number, turn_out);
        (Place { lobby: self.clone(), source, number }, lost)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.lobby.places.lock().remove(self.source, self.number);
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
