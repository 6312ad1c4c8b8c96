# `make FOLDER` uses everyday programs in a folder, and `check FOLDER` uses what they have left.
set -eu
source=$(mktemp -d)
mkdir -p "$source/a/empty"
echo hello >"$source/a/file"
echo true >"$source/run.sh"
ln -s a/file "$source/latest"
chmod 750 "$source" "$source/run.sh" "$source/a/empty"
find "$source" -exec touch -h -d 2020-02-02T02:02:02.123456789Z {} +
git() { command git -c user.name=A -c user.email=a@example.com -c safe.directory='*' "$@"; }
cd "$2"

if [ "$1" = make ]; then
  git init -q repository
  for n in 1 2 3 4 5 6; do
    mkdir "repository/$n"
    seq "$n" 9000 >"repository/$n/numbers"
    ln -sfn "$n" repository/latest
    git -C repository add .
    git -C repository commit -qm "Step $n"
    [ "$n" != 3 ] || git -C repository gc -q
  done
  git clone -q repository clone  # By hard links.
  rsync -a "$source/" copy/
  python - <<'END'
import os, sqlite3
databases = [sqlite3.connect(name, isolation_level=None) for name in ("plain.db", "other.db")]
databases[1].execute("PRAGMA journal_mode=" + os.environ["JOURNAL_MODE"])
def add_rows():
    for database in databases:
        database.execute("CREATE TABLE IF NOT EXISTS rows (text PRIMARY KEY)")
        for _ in range(20):
            database.execute("INSERT INTO rows VALUES (hex(randomblob(2000)))")
add_rows()  # They stay open, so the agent sees them so.
import datasets, huggingface_hub
add_rows()
rows = datasets.Dataset.from_dict({"n": range(1000)})
rows.map(lambda row: {"twice": 2 * row["n"]}, cache_file_name="./mapped.arrow").save_to_disk("rows")
huggingface_hub.hf_hub_download("org/model", "model.safetensors", cache_dir="hub")
add_rows()
for database in databases:
    database.close()
END
else
  for folder in repository clone; do
    git -C $folder fsck --full --strict --no-dangling
    [ "$(git -C $folder rev-list --count HEAD)" = 6 ]
    if git -C $folder status --porcelain | grep .; then exit 1; fi
  done
  rsync -a --checksum --delete --dry-run --itemize-changes "$source/" copy/ >"$source.changes"
  if grep . "$source.changes"; then exit 1; fi
  HF_HUB_OFFLINE=1 python - <<'END'
import os, sqlite3, datasets, huggingface_hub, safetensors.numpy
for database in map(sqlite3.connect, ("plain.db", "other.db")):
    assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert database.execute("SELECT count(*) FROM rows").fetchall() == [(60,)]
    database.close()
assert list(datasets.load_from_disk("rows")["twice"]) == list(range(0, 2000, 2))
file = huggingface_hub.hf_hub_download("org/model", "model.safetensors", cache_dir="hub")
assert os.path.islink(file)
assert safetensors.numpy.load_file(file)["weight"].sum() == 1000
END
fi
rm -r "$source"*
