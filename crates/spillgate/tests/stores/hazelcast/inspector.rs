//! Goes behind the store's back, mostly through `Inspector.java`. Keys and values are in hex.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use spillgate_hazelcast::{Client, Key, Processor};
use spillgate_test_servers::hazelcast::{CLUSTER_NAME, Cluster};

use crate::shared::outages::eventually;

pub const LANES: u16 = 16;
const LANE_SPACING: u16 = 17;

const INSPECTOR: Processor = Processor {
    factory_id: 7001,
    class_id: 2,
};
const LIMIT_PROCESSOR: Processor = Processor {
    factory_id: i32::from_be_bytes(*b"SPLG"),
    class_id: 2,
};

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub value: String,
    /// Since the epoch.
    pub expiry: Duration,
}

impl Entry {
    /// Otherwise it is a node's last call.
    pub fn is_usage(&self) -> bool {
        !self.value.starts_with("05")
    }
}

pub struct Inspector {
    client: Client,
    map: String,
}

impl Inspector {
    pub fn of(cluster: &Cluster, namespace: &str) -> Self {
        Self {
            client: Client::start([cluster.address(0)], CLUSTER_NAME),
            map: format!("spillgate.{namespace}"),
        }
    }

    async fn run(&self, processor: Processor, group: u16, key: &str, request: &[u8]) -> Vec<u8> {
        let bytes = &from_hex(key);
        let reply = (self.client).execute(&self.map, Key { group, bytes }, processor, request);
        reply.await.unwrap().to_vec()
    }

    async fn ask(&self, group: u16, key: &str, request: &str) -> String {
        String::from_utf8(self.run(INSPECTOR, group, key, request.as_bytes()).await).unwrap()
    }

    async fn lists(&self) -> Vec<String> {
        let mut lists = Vec::new();
        for lane in 0..LANES {
            lists.push(
                self.ask(lane * LANE_SPACING, "", &format!("list {}", self.map))
                    .await,
            );
        }
        lists
    }

    /// The ports of the members that own a lane.
    pub async fn owners(&self) -> BTreeSet<u16> {
        let port = |list: &String| list.lines().next().unwrap().parse().unwrap();
        self.lists().await.iter().map(port).collect()
    }

    /// Those that have expired but still take up memory are included.
    pub async fn entries(&self) -> BTreeMap<String, Entry> {
        let entry = |line: &str| {
            let [key, value, expiry] = line.split(' ').collect::<Vec<_>>().try_into().unwrap();
            let expiry = Duration::from_millis(expiry.parse().unwrap());
            let value = value.into();
            (key.into(), Entry { value, expiry })
        };
        let lists = self.lists().await;
        (lists
            .iter()
            .flat_map(|list| list.lines().skip(1))
            .map(entry))
        .collect()
    }

    pub async fn usage(&self) -> BTreeMap<String, Entry> {
        let mut entries = self.entries().await;
        entries.retain(|_, entry| entry.is_usage());
        entries
    }

    /// How many entries this many members hold between them, backups included.
    pub async fn held(&self, members: usize) -> usize {
        let groups = || self.client.group_of_each_member();
        eventually("every member is known", async || groups().len() == members).await;
        let mut held = 0;
        for group in groups() {
            let count = self.ask(group, "", &format!("held {}", self.map)).await;
            held += count.parse::<usize>().unwrap();
        }
        held
    }

    /// Runs `put HEX`, `text WORD` or `remove` on a state or one of its pages.
    pub async fn set(&self, key: &str, request: &str) {
        let lane = u16::from_str_radix(&key[31..32], 16).unwrap();
        self.ask(lane * LANE_SPACING, key, request).await;
    }

    /// Sends a node's call of this number, which charges 1 to a sliding log of 100 a day. Returns
    /// the reply, with its time, and the usage that it reports.
    pub async fn charge(&self, lane: u16, number: u64) -> (Vec<u8>, Option<u8>) {
        let day = 86_400_000_000_u64;
        let ask = [100, day, 100, 1, 0, 0, 0, 0, 0, 0].map(|field| format!("{field:014x}"));
        let call = format!(
            "{number:016x} 0001 {lane:032x} {:016x}  {:014x} 0001 0001 02  01 02 0000 {}  0001 0001 0001 01",
            0,
            0,
            ask.concat()
        );
        let request = [
            &[self.map.len() as u8],
            self.map.as_bytes(),
            &from_hex(&call),
        ]
        .concat();
        let reply = self
            .run(LIMIT_PROCESSOR, lane * LANE_SPACING, "c0de", &request)
            .await;
        let used = reply.get(30).copied();
        (reply, used)
    }
}

fn from_hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}
