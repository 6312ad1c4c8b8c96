"""Getting into a real job, with Gardu's commands and with OpenSSH's."""

import re
import subprocess

from tests.support.processes import clean_env, eventually, gardu, program


class Inside:
    def __init__(self, stack, client, job, key=None):
        self.job, self._stack = job, stack
        self.env = {"GARDU_URL": stack.url, "GARDU_API_KEY": key or client.key}
        eventually(lambda: client.job(job.id).state not in ("queued", "provisioning", "starting"))
        assert client.job(job.id).state == "running", client.job(job.id).reason

    def exec(self, *command, node=0, options=(), stdin=None):
        arguments = self.job.id, f"--node={node}", *options, "--", *command
        return gardu("exec", *arguments, stdin=stdin, **self.env)

    def output(self, shell_line, node=0):
        done = self.exec("sh", "-c", shell_line, node=node)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    def forward(self, name, port, node=0):
        """The command, and its local port."""
        arguments = self.job.id, f"0:{port}", f"--node={node}"
        command = self._stack.spawn(name, "forward", *arguments, env=self.env)
        found = command.until(
            lambda: re.search(r"localhost:(\d+) ", command.log_file.read_text()), "forward"
        )
        return command, int(found[1])

    def write_ssh_config(self, file):
        file.write_text(gardu("ssh-config", self.job.id, **self.env).stdout)
        return file

    def openssh(self, name, *arguments, stdin=b""):
        argv = [program(name, "openssh-client rsync"), *map(str, arguments)]
        done = subprocess.run(
            argv, input=stdin, capture_output=True, env=clean_env(**self.env), timeout=180
        )
        assert (done.returncode, done.stderr) == (0, b""), done.stderr
        return done.stdout
