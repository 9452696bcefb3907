"""Hosts in network namespaces, joined by a router that is one too. None has a way to any other network."""

import os
import secrets
import shutil
import subprocess

import pytest

needs_namespaces = pytest.mark.skipif(
    os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")), reason="needs root, iproute2 and nftables"
)


class Hosts:
    def __init__(self, folder, names):
        """`names` maps each host to the names by which the others know it."""
        self._tag = f"splitfl-{secrets.token_hex(3)}"
        self._made = []
        self.addresses = {host: f"10.77.{index}.2" for index, host in enumerate(names)}
        self._hosts_file = folder / "hosts"
        lines = [f"{self.addresses[host]} {' '.join(known)}\n" for host, known in names.items()]
        self._hosts_file.write_text("127.0.0.1 localhost\n" + "".join(lines))

    def __enter__(self):
        try:
            self._add("router")
            self.run("router", "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
            for index, (host, address) in enumerate(self.addresses.items()):
                self._add(host)
                gateway = f"10.77.{index}.1"
                self._ip("router", f"link add to{index} type veth peer name eth0 netns {self._tag}-{host}")
                for side, device, own in (("router", f"to{index}", gateway), (host, "eth0", address)):
                    self._ip(side, f"address add {own}/24 dev {device}")
                    self._ip(side, f"link set {device} up")
                self._ip(host, f"route add default via {gateway}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for namespace in self._made:
            subprocess.run(["ip", "netns", "delete", namespace], check=True)

    def prefix(self, host):
        """Runs the rest of a command line on `host`. The mount is private to that process, and it has no proxy."""
        script = 'unset https_proxy HTTPS_PROXY; mount --bind "$0" /etc/hosts && exec "$@"'
        return ["ip", "netns", "exec", f"{self._tag}-{host}", "sh", "-c", script, str(self._hosts_file)]

    def run(self, host, *command, check=True):
        return subprocess.run([*self.prefix(host), *command], check=check, capture_output=True, text=True)

    def firewall(self, *rules):
        """Replaces the rules for what the router forwards."""
        chain = "\n".join(["type filter hook forward priority 0", *rules])
        self.run("router", "nft", f"flush ruleset; table ip router {{ chain forwarded {{\n{chain}\n}}\n}}")

    def _add(self, host):
        subprocess.run(["ip", "netns", "add", f"{self._tag}-{host}"], check=True)
        self._made.append(f"{self._tag}-{host}")
        self._ip(host, "link set lo up")

    def _ip(self, host, words):
        subprocess.run(["ip", "-netns", f"{self._tag}-{host}", *words.split()], check=True)
