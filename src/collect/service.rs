//! Gives each process a service name that survives restarts.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{BufReader, Read},
    path::{Path, PathBuf},
};

use rustc_hash::FxHashMap;
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    cgroup::{self, Container},
    patience, read_text,
};
use crate::sample::{Name, Origin};

const MAX_CACHED_CONTAINERS: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub service: Name,
    /// The service's name before the user's settings renamed it.
    pub found_as: Name,
    pub origin: Origin,
    pub machine: Option<Name>,
    pub units: Vec<String>,
    pub reads: u32,
    jvm_main: Option<Name>,
}

pub struct Names {
    /// From a service or process name to the name that the user gave it.
    aliases: BTreeMap<Name, Name>,
    containers: FxHashMap<String, Name>,
    root: PathBuf,
}

impl Names {
    pub fn new(aliases: BTreeMap<Name, Name>) -> Self {
        Self { aliases, containers: FxHashMap::default(), root: "/".into() }
    }

    pub fn identify(&mut self, task: u32, process_name: &Name, before: Option<&Identity>) -> Identity {
        let cgroup = match (read_text(format!("/proc/{task}/cgroup")), before) {
            // A host that is out of files must not rename its services.
            (Err(_), Some(before)) => return before.clone(),
            (text, _) => cgroup::parse(&text.unwrap_or_default()),
        };
        let jvm_main = match before.and_then(|before| before.jvm_main.clone()) {
            None if &**process_name == "java" => patience::within_a_moment(move || read_jvm_main(task)).flatten(),
            known => known,
        };
        let unit = cgroup.service.map(Name::from);
        let origin = match (&cgroup.container, unit.clone()) {
            (Some(Container { pod_uid: Some(_), .. }), _) => Origin::Kubernetes,
            (Some(Container { engine: "lxc" | "machine", .. }) | None, Some(unit)) if cgroup.user_manager => {
                Origin::SystemdUser { unit }
            }
            (Some(Container { engine: "lxc" | "machine", .. }) | None, Some(unit)) => Origin::Systemd { unit },
            (Some(container), _) => Origin::Container { engine: container.engine.into() },
            (None, None) => Origin::Plain,
        };
        let found_as = unit
            .or_else(|| cgroup.container.map(|container| self.container_name(&container)))
            .or_else(|| jvm_main.clone())
            .unwrap_or_else(|| process_name.clone());
        let alias = [Some(&found_as), jvm_main.as_ref(), Some(process_name)]
            .into_iter()
            .flatten()
            .find_map(|name| self.aliases.get(name));
        let service = alias.unwrap_or(&found_as).clone();
        let reads = before.map_or(1, |before| before.reads.saturating_add(1));
        Identity {
            service,
            found_as,
            origin,
            machine: cgroup.machine.map(Name::from),
            units: cgroup.units,
            reads,
            jvm_main,
        }
    }

    fn container_name(&mut self, container: &Container) -> Name {
        let Container { engine, id, pod_uid } = container;
        if matches!(*engine, "lxc" | "machine") {
            return id.as_str().into();
        }
        if let Some(name) = self.containers.get(id) {
            return name.clone();
        }
        let name = match (pod_uid, *engine) {
            (Some(uid), _) => kubernetes_name(&self.root, uid, id),
            (None, "docker") => docker_name(&self.root, id),
            (None, "podman" | "crio") => podman_name(&self.root, id),
            (None, _) => nerdctl_name(&self.root, id),
        };
        // A miss is not cached: the engine may write its files a moment after the container starts.
        let Some(name) = name.map(Name::from) else { return format!("{engine}-{}", &id[..12]).into() };
        if self.containers.len() >= MAX_CACHED_CONTAINERS {
            self.containers.clear();
        }
        self.containers.entry(id.clone()).or_insert(name).clone()
    }
}

/// Only the fields that `T` names are kept. These files also hold the container's environment.
fn read_json<T: DeserializeOwned>(path: PathBuf) -> Option<T> {
    serde_json::from_reader(BufReader::new(File::open(path).ok()?.take(16 << 20))).ok()
}

fn file_names(directory: PathBuf) -> impl Iterator<Item = String> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
}

fn docker_name(root: &Path, id: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Config {
        #[serde(rename = "Name")]
        name: String,
    }
    let config: Config = read_json(root.join(format!("var/lib/docker/containers/{id}/config.v2.json")))?;
    let name = config.name.trim_start_matches('/');
    // Swarm names a task `service.slot.task-id`.
    let is_task_id = |text: &str| text.len() == 25;
    Some(name.rsplit_once('.').filter(|(_, last)| is_task_id(last)).map_or(name, |(task, _)| task).to_owned())
}

fn podman_name(root: &Path, id: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Record {
        id: String,
        #[serde(default)]
        names: Vec<String>,
    }
    let store = root.join("var/lib/containers/storage/overlay-containers");
    let lists = ["containers.json", "volatile-containers.json"].map(|file| read_json::<Vec<Record>>(store.join(file)));
    lists.into_iter().flatten().flatten().find(|record| record.id == id)?.names.into_iter().next()
}

/// nerdctl keeps a file for each name, which holds the container's ID.
fn nerdctl_name(root: &Path, id: &str) -> Option<String> {
    let stores = root.join("var/lib/nerdctl");
    file_names(stores.clone()).find_map(|store| {
        let names = stores.join(store).join("names/default");
        file_names(names.clone()).find(|name| read_text(names.join(name)).is_ok_and(|text| text.trim() == id))
    })
}

/// `namespace/workload`, then `/container` if that differs, from the names of the kubelet's log files.
fn kubernetes_name(root: &Path, pod_uid: &str, id: &str) -> Option<String> {
    let suffix = format!("-{id}.log");
    let from_container_log = file_names(root.join("var/log/containers")).find_map(|file| {
        let mut parts = file.strip_suffix(&suffix)?.splitn(3, '_');
        let (workload, namespace, container) = (workload_of(parts.next()?), parts.next()?, parts.next()?);
        Some(if container == workload {
            format!("{namespace}/{workload}")
        } else {
            format!("{namespace}/{workload}/{container}")
        })
    });
    from_container_log.or_else(|| {
        file_names(root.join("var/log/pods")).find_map(|folder| {
            let (namespace, pod) = folder.strip_suffix(pod_uid)?.strip_suffix('_')?.split_once('_')?;
            Some(format!("{namespace}/{}", workload_of(pod)))
        })
    })
}

/// Strips the random suffixes of a pod's name. Kubernetes draws them from an alphabet without vowels.
fn workload_of(pod: &str) -> &str {
    let is_random = |part: &str| part.chars().all(|c| "bcdfghjklmnpqrstvwxz2456789".contains(c));
    let Some((owner, _)) = pod.rsplit_once('-').filter(|(_, last)| last.len() == 5 && is_random(last)) else {
        return pod;
    };
    let is_revision = |part: &str| (8..=10).contains(&part.len()) && (is_random(part) || part.parse::<u64>().is_ok());
    owner.rsplit_once('-').filter(|(_, last)| is_revision(last)).map_or(owner, |(workload, _)| workload)
}

fn read_jvm_main(task: u32) -> Option<Name> {
    jvm_main(&read_text(format!("/proc/{task}/cmdline")).ok()?).map(Name::from)
}

/// The jar or main class, and nothing else: arguments may hold secrets.
fn jvm_main(command_line: &str) -> Option<&str> {
    const TAKE_A_VALUE: [&str; 16] = [
        "-cp",
        "-classpath",
        "--class-path",
        "-p",
        "--module-path",
        "--upgrade-module-path",
        "--add-modules",
        "--add-opens",
        "--add-exports",
        "--add-reads",
        "--patch-module",
        "--limit-modules",
        "--enable-native-access",
        "--source",
        "--describe-module",
        "-d",
    ];
    let mut arguments = command_line.split('\0').skip(1);
    let mut may_be_in_a_file = false;
    while let Some(argument) = arguments.next() {
        if TAKE_A_VALUE.contains(&argument) {
            arguments.next();
        } else if argument.starts_with('@') {
            may_be_in_a_file = true;
        } else if !argument.starts_with('-') || argument.starts_with("--module=") {
            let name = argument.trim_start_matches("--module=").rsplit('/').next()?;
            let is_class = name.rsplit('.').next()?.starts_with(char::is_uppercase)
                && name.chars().all(|c| c.is_alphanumeric() || "._$".contains(c));
            let is_file = [".jar", ".war", ".java"].iter().any(|extension| name.ends_with(extension));
            // After an argument file, a bare word may be the program's first argument rather than its class.
            let is_main = is_file || if may_be_in_a_file { is_class && name.contains('.') } else { !name.is_empty() };
            return is_main.then_some(name);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_jvm_is_named_after_its_jar_or_main_class() {
        for (command, name) in [
            ("java -Xmx1g -Dpassword=x -jar /opt/app/orders.jar --token t", Some("orders.jar")),
            ("java -cp a.jar:b.jar --add-opens java.base/x=ALL com.shop.Orders secret", Some("com.shop.Orders")),
            ("java -p mods -m shop/com.shop.Orders", Some("com.shop.Orders")),
            ("java @options hunter2", None),
            ("java -version", None),
        ] {
            assert_eq!(jvm_main(&command.replace(' ', "\0")), name, "{command}");
        }
    }

    #[test]
    fn pods_are_named_after_their_workload() {
        assert_eq!(workload_of("order-api-7d9f8b6c5d-x2v4q"), "order-api");
        assert_eq!(workload_of("log-agent-k8w2z"), "log-agent");
        assert_eq!(workload_of("nightly-29112480-bq7tn"), "nightly");
        assert_eq!(workload_of("kafka-0"), "kafka-0");
    }

    #[test]
    fn containers_are_named_from_their_engines_files() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        let id = |digit: &str| digit.repeat(64);
        write(&format!("var/lib/docker/containers/{}/config.v2.json", id("1")), r#"{"Name":"/orders","Config":{}}"#);
        let record = format!(r#"[{{"id":"{}","names":["billing"]}}]"#, id("2"));
        write("var/lib/containers/storage/overlay-containers/containers.json", &record);
        write(&format!("var/log/containers/cart-7d9f8b6c5d-x2v4q_shop_proxy-{}.log", id("3")), "");
        write("var/log/pods/shop_cart-7d9f8b6c5d-x2v4q_uid/proxy/0.log", "");
        write("var/lib/nerdctl/1935db59/names/default/mailer", &id("5"));

        let mut names = Names { root: root.path().into(), ..Names::new(BTreeMap::new()) };
        for (engine, digit, pod_uid, expected) in [
            ("docker", "1", None, "orders"),
            ("podman", "2", None, "billing"),
            ("containerd", "3", Some("uid"), "shop/cart/proxy"),
            ("crio", "4", Some("uid"), "shop/cart"),
            ("containerd", "5", None, "mailer"),
            ("docker", "6", None, "docker-666666666666"),
        ] {
            let container = Container { engine, id: id(digit), pod_uid: pod_uid.map(String::from) };
            assert_eq!(&*names.container_name(&container), expected);
        }
    }
}
