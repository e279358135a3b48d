"""Options, instructions and factories. No sandbox is started unless a test says so."""

import asyncio
import copy
import inspect
import os
import pickle
import pydoc
import re
import threading

import cloudpickle
import dspy
import pytest

from sandbox_rlm import E2BInterpreter, SandboxInterpreter, SuperserveInterpreter, backends
from sandbox_rlm.backends import E2BBackend, LocalBackend, SuperserveBackend
from sandbox_rlm.options import OPTION_FIELDS
from tests.support import PROJECT, error_of, run_python, terminal

KEY = "a-very-secret-key"


def test_importing_the_package_imports_no_sdk():
    script = "import sys, sandbox_rlm.backends; print({'e2b', 'superserve'} & set(sys.modules))"
    assert run_python(script) == "set()\n"


def test_it_is_a_dspy_interpreter():
    assert isinstance(SandboxInterpreter(), dspy.CodeInterpreter)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"templat": "x"}, "Did you mean 'template'"),
        ({"backend": "e2c"}, "one of 'local'"),
        ({"backend": E2BBackend}, "Backend object"),
        ({"backend": "local", "template": "base"}, "no templates"),
        ({"backend": E2BBackend(allow_out=["example.com"])}, "network=True"),
        ({"backend": SuperserveBackend(snapshot="s"), "template": "t"}, "only one"),
        ({"execution_timeout": 0}, "positive"),
        ({"execution_timeout": "60"}, "number of seconds"),
        ({"sandbox_timeout": None}, "number of seconds"),
        ({"start_timeout": float("nan")}, "finite"),
        ({"on_timeout": "stop"}, '"kill" or "interrupt"'),
        ({"network": "false"}, "True or False"),
        ({"env": {"A": 1}}, "a string"),
        ({"env": {"A=B": ""}}, "letters"),
        ({"packages": "pandas"}, "a list"),
        ({"packages": ["--index-url=x"]}, "not a requirement"),
        ({"packages": ["a\n--index-url=x"]}, "not a requirement"),
        ({"files": {"../a": b""}}, "working directory"),
        ({"files": {"a": b"", "./a": b""}}, "twice"),
        ({"files": {"a": 1}}, "host path or bytes"),
        ({"on_output": 1}, "function"),
        ({"setup": ["import os"]}, "source in a string"),
        ({"template": ""}, "template must be the name"),
        ({"on_output": asyncio.sleep}, "synchronous"),
    ],
)
def test_a_bad_option_fails_at_once_however_it_is_given(options, why):
    for configure in (
        lambda: SandboxInterpreter(**options),
        lambda: SandboxInterpreter.factory(**options),
        lambda: type("Subclass", (SandboxInterpreter,), options),
    ):
        with pytest.raises((TypeError, ValueError), match=why):
            configure()


@pytest.mark.parametrize(
    ("arguments", "options", "meant"),
    [
        (["docker"], {}, "Did you mean backend='docker'"),
        ([LocalBackend()], {}, "Did you mean backend=LocalBackend(...)"),
        ([[print]], {}, "tools must be a dict"),
        ([], {"timeout": 60}, "Did you mean 'execution_timeout'"),
        ([], {"image": "python"}, "Did you mean 'template'"),
        ([], {"memory_mb": 512}, "backend=LocalBackend(memory_mb=...)"),
        ([], {"memory_mb": 512, "backend": "podman"}, "backend=PodmanBackend(memory_mb=...)"),
        ([], {"api_key": KEY, "backend": "superserve"}, "backend=SuperserveBackend(api_key=...)"),
        ([], {"namespace": "batch"}, "backend=KubernetesBackend(namespace=...)"),
    ],
)
def test_a_natural_mistake_is_told_what_was_meant(arguments, options, meant):
    with pytest.raises(TypeError, match=re.escape(meant)):
        SandboxInterpreter.factory(*arguments, **options)


@pytest.mark.parametrize("method", ["session", "prepare"])
def test_a_factorys_method_on_the_class_says_where_it_is(method):
    for source in (E2BInterpreter, E2BInterpreter()):
        with pytest.raises(AttributeError, match=re.escape(f"E2BInterpreter.factory(...).{method}()")):
            getattr(source, method)()
    setattr(box := SandboxInterpreter(), method, "the user's own")
    assert getattr(box, method) == "the user's own"


def test_a_keyword_beats_a_class_attribute():
    class Data(SuperserveInterpreter):
        template = "a"
        step_timeout = 5
        template_notes = "not an option"

    assert (Data().template, Data().execution_timeout) == ("a", 5)
    assert Data(from_template="b").template == Data.factory(template="b")().template == "b"
    assert Data(execution_timeout=None).execution_timeout is None
    with pytest.raises(TypeError, match="only one"):
        Data(template="a", from_template="b")
    with pytest.raises(ValueError, match="always uses superserve"):
        Data(backend="e2b")


def test_on_output_in_a_class_body_may_be_a_function_or_a_method():
    seen = []

    class WithFunction(SandboxInterpreter):
        on_output = lambda text: seen.append(text)  # noqa: E731

    class WithMethod(SandboxInterpreter):
        def on_output(self, text):
            seen.append(text.upper())

    for kind in (WithFunction, WithMethod):
        with kind() as box:
            box("print('a', end='')")
    assert seen == ["a", "A"]


def test_instructions_say_what_is_set_and_otherwise_only_what_is_always_true(monkeypatch):
    monkeypatch.setenv("SANDBOX_RLM_BACKEND", "nonsense")
    base = SandboxInterpreter.execution_instructions
    assert base == E2BInterpreter.execution_instructions == SuperserveInterpreter.factory().execution_instructions
    assert len(SandboxInterpreter.factory(installable=[]).execution_instructions) < 400 and len(base) < 650
    for options, sentence in [
        ({"network": True}, "network is on."),
        ({"execution_timeout": 30}, "30 seconds"),
        ({"on_timeout": "kill"}, "600 seconds ends the whole run"),
        ({"setup": "import pandas as pd"}, "pd (pandas)"),
        ({"packages": ["pandas>=2", "x @ https://user:secret@example.com/x.whl"]}, "packages: pandas, x."),
        ({"files": {"data": "."}}, "'data'"),
        ({"output_dir": "out"}, "outputs/"),
    ]:
        subclass = type("Subclass", (SandboxInterpreter,), options)
        for source in (subclass, subclass(), SandboxInterpreter(**options), SandboxInterpreter.factory(**options)):
            assert sentence in source.execution_instructions.removeprefix(base)


def test_explicit_instructions_are_used_as_written():
    class Terse(SandboxInterpreter):
        execution_instructions = "Be brief."

    assert Terse.factory(network=True).execution_instructions == Terse().execution_instructions == "Be brief."
    assert SandboxInterpreter.factory(execution_instructions="Mine.")().execution_instructions == "Mine."


def test_the_backend_is_chosen_at_start_and_never_by_a_key(interpreters, monkeypatch, caplog):
    backends._mention_unused_key.cache_clear()
    first, second, later, wrong = (interpreters() for _ in range(4))
    first.start()
    second.start()
    assert "backend=local" in repr(first) and caplog.text.count("E2B_API_KEY is set") == 1
    monkeypatch.setenv("SANDBOX_RLM_BACKEND", "e2b")
    later.start()
    assert "backend=e2b" in repr(later) and "backend=local" in repr(first)
    monkeypatch.setenv("SANDBOX_RLM_BACKEND", "e2c")
    with terminal("SANDBOX_RLM_BACKEND is 'e2c'"):
        wrong.start()


def test_a_key_is_in_no_pickle_or_repr():
    class Subclass(E2BInterpreter):
        backend = E2BBackend(api_key=KEY)

    factory = SandboxInterpreter.factory(backend=SuperserveBackend(api_key=KEY), env={"TOKEN": "env-value"})

    class TakesKey(E2BInterpreter):
        def __init__(self, api_key=None):
            super().__init__(backend=E2BBackend(api_key=api_key))

    for thing in (Subclass, factory, Subclass.backend, TakesKey.factory(api_key=KEY)):
        assert KEY.encode() not in cloudpickle.dumps(thing) and KEY not in repr(thing)
    assert "env-value" not in repr(factory) and KEY not in repr(vars(Subclass.backend))


SECRET_NAMES = ["GITHUB_TOKEN", "PGPASSWORD", "DB_PASS", "GH_PAT", "MYSQL_PWD", "OPENAI_API_KEY_2", "npm_authToken"]
PLAIN_NAMES = ["PATH", "PWD", "OLDPWD", "TOKENIZERS_PARALLELISM", "MAX_TOKENS", "TOKEN_FILE", "PROXY_BYPASS", "COMPAT"]


def configured(how, env):
    """An `interpreter_factory` with this `env`."""
    if how == "keyword":
        return SandboxInterpreter.factory(env=env)
    if how == "conversation":
        return SandboxInterpreter.factory(env=env).session()
    if how == "mixin":
        return type("Subclass", (type("Mixin", (), {"env": env}), SandboxInterpreter), {})
    subclass = type("Subclass", (SandboxInterpreter,), {"env": {}})
    if how == "changed in place":
        subclass.env.update(env)
        return subclass
    if how == "assigned later":
        factory, subclass.env = subclass.factory(), env
        return factory
    if how == "computed instructions":
        subclass.execution_instructions = property(lambda self: "Be brief.")
        return subclass.factory(env=env)
    return type("Subclass", (SandboxInterpreter,), {"env": env})


WAYS = ["keyword", "conversation", "class", "mixin", "changed in place", "assigned later", "computed instructions"]


def test_a_saved_program_has_no_secret_of_env_and_reads_each_when_it_runs(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_TOKEN", raising=False)
    program = dspy.Module()
    program.rlms = [
        dspy.RLM("n -> answer", interpreter_factory=configured(how, {"GITHUB_TOKEN": KEY, "STAGE": "test"}))
        for how in WAYS
    ]
    program.save(tmp_path, save_program=True)
    assert KEY.encode() not in (tmp_path / "program.pkl").read_bytes()
    script = """
        import os, sys, dspy
        from tests.support import Scripted, terminal

        dspy.configure(lm=Scripted(n=["import os; SUBMIT(os.environ['GITHUB_TOKEN'] + ' ' + os.environ['STAGE'])"]))
        program = dspy.load(sys.argv[1], allow_pickle=True).deepcopy()
        for rlm in program.rlms:
            with terminal("Set the environment variable GITHUB_TOKEN"):
                rlm(n=1)
        os.environ.update(GITHUB_TOKEN="from-this-host", STAGE="not read")
        for rlm in program.rlms:
            print(rlm(n=1).answer)
        program.save(sys.argv[1], save_program=True)
    """
    assert run_python(script, tmp_path) == "from-this-host test\n" * len(WAYS)
    assert b"from-this-host" not in (tmp_path / "program.pkl").read_bytes()


VAULT = "from-the-vault-42"


def with_secrets_in_text(how):
    env = {"VAULT_TOKEN": VAULT, "HEADER": f"Bearer {VAULT}"}
    options = {
        "setup": f"found = [{KEY!r}, {VAULT!r}, 'pg://me:p@$$;word@db.test/a', 'pg://you:swordfish@db.test/b']",
        "packages": ["six", f"lib @ git+https://oauth2:{KEY}@git.test/lib", f"other @ {os.environ['WHEEL_URL']}"],
        "installable": (f"geo @ https://{'t' * 20}@files.test/geo-1-py3-none-any.whl?v=1&sig={'s' * 20}",),
    }
    if how == "keyword":
        return SandboxInterpreter.factory(env=env, **options)
    base = type("Base", (SandboxInterpreter,), options)
    return type("Own", (base,), {"env": env}) if how == "class" else base.factory(env=env)


@pytest.mark.parametrize("how", ["keyword", "class", "both"])
def test_a_saved_program_has_no_secret_of_setup_or_a_packages_url(how, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", KEY)
    monkeypatch.setenv("WHEEL_URL", "https://bot:hunter2@files.test/other-1-py3-none-any.whl")
    factory = with_secrets_in_text(how)
    dspy.RLM("n -> answer", interpreter_factory=factory).save(tmp_path, save_program=True)
    secrets = f"{KEY}|{VAULT}|;word|swordfish|hunter2|t{{20}}|s{{20}}"
    assert not re.findall(secrets.encode(), (tmp_path / "program.pkl").read_bytes())
    dspy.load(tmp_path, allow_pickle=True)
    assert "swordfish" in factory().setup
    monkeypatch.delenv("GITHUB_TOKEN")
    monkeypatch.delenv("WHEEL_URL")
    script = """
        import os, re, sys, dspy

        factory = dspy.load(sys.argv[1], allow_pickle=True).deepcopy()._interpreter_factory
        assert "lib, other, six" in factory.execution_instructions
        while True:
            try:
                box = factory()
                break
            except dspy.CodeInterpreterError as error:
                variable = re.match(r"Set the environment variable (\\w+)", str(error))[1]
                os.environ[variable] = variable.lower()
        print(box.setup, *box.packages, *box.installable, sep="\\n")
    """
    assert run_python(script, tmp_path).splitlines() == [
        "found = ['github_token', 'vault_token', 'pg://me:setup_password_db_test@db.test/a', "
        "'pg://you:setup_password_db_test_2@db.test/b']",
        "six",
        "lib @ git+https://oauth2:github_token@git.test/lib",
        "other @ wheel_url",
        "geo @ https://installable_token_files_test@files.test/geo-1-py3-none-any.whl"
        "?v=1&sig=installable_sig_files_test",
    ]


@pytest.mark.parametrize(
    "login", ["{user}:{os.environ['DB_PASS']}", "me:{password}", "%s:%s", "me:$PASS", "git", "data"]
)
def test_what_only_looks_like_a_secret_in_setup_is_saved_as_it_is(login, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    factory = SandboxInterpreter.factory(setup=f'url = "postgres://{login}@db.test/a?key=1"', packages=["my-postgres"])
    saved = pickle.dumps(factory)
    monkeypatch.setenv("DB_PASSWORD", "another")
    assert (pickle.loads(saved)().setup, pickle.loads(saved)().packages) == (factory().setup, ["my-postgres"])


def test_a_weak_password_is_cut_only_where_it_is_a_password(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    setup = "url = 'postgres://postgres:postgres@[::1]/postgres'"
    saved = pickle.dumps(SandboxInterpreter.factory(setup=setup))
    monkeypatch.setenv("DB_PASSWORD", "new")
    assert pickle.loads(saved)().setup == setup.replace(":postgres@", ":new@")


@pytest.mark.parametrize("how", ["keyword", "class", "mixin"])
def test_saving_loading_and_copying_leave_the_originals_secrets_alone(how):
    factory = configured(how, {"GITHUB_TOKEN": KEY})
    cloudpickle.loads(cloudpickle.dumps(factory))
    assert factory().env == copy.deepcopy(factory)().env == {"GITHUB_TOKEN": KEY}


def test_which_values_of_env_are_saved(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", KEY)
    secret = dict.fromkeys(SECRET_NAMES, "short") | {"DATABASE": "postgres://me:pw@db/x", "HEADER": f"Bearer {KEY}"}
    plain = dict.fromkeys(PLAIN_NAMES, "an ordinary value") | {"HF_TOKEN": "", "SITE": "https://example.com/@a?b=c"}
    plain["REMOTE"] = "ssh://git@example.com/project"
    loaded = pickle.loads(pickle.dumps(SandboxInterpreter.factory(env=secret | plain)))
    for name in secret:
        monkeypatch.setenv(name, "read")
    assert loaded().env == dict.fromkeys(secret, "read") | plain


def test_a_tools_error_loses_the_values_that_are_named_like_secrets(make, monkeypatch):
    values = {name: f"value-of-{name}" for name in SECRET_NAMES + PLAIN_NAMES}
    values |= {"PATH": os.environ["PATH"], "LONGER_KEY": "value-of-GH_PAT-and-more"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)

    def connect():
        raise RuntimeError(" ".join(values.values()))

    expected = [value if name in PLAIN_NAMES else "***" for name, value in values.items()]
    assert " ".join(expected) in error_of(make({"connect": connect}), "connect()")


def test_a_copy_keeps_the_key_and_a_loaded_factory_reads_the_environment(provider, monkeypatch):
    kind = {"e2b": E2BBackend, "superserve": SuperserveBackend}[provider.name]
    lock = threading.Lock()
    factory = SandboxInterpreter.factory(backend=kind(api_key=provider.api_key))
    assert copy.deepcopy(SandboxInterpreter.factory(callbacks=[lock]))().callbacks == [lock]
    loaded = pickle.loads(pickle.dumps(factory))
    with loaded() as box:
        assert box("1") == 1
    monkeypatch.delenv(kind.key_variable)
    with copy.deepcopy(factory)() as box:
        assert box("1") == 1
    with terminal(f"Set {kind.key_variable}"):
        loaded().start()


def test_factories_saved_by_the_first_release_still_load():
    local, e2b, superserve = pickle.loads((PROJECT / "tests/stored/factories-0.1.pickle").read_bytes())
    box = local()
    assert (box.backend, box.env, box.files) == (LocalBackend(memory_mb=512), {"A": "1"}, {"a.txt": b"a"})
    assert (box.packages, box.output_dir, box.on_timeout) == (["pandas"], "out", "interrupt")
    assert repr(e2b().backend) == "E2BBackend(allow_out=['example.com'], cpu_count=2, memory_mb=1024)"
    assert e2b().backend._key() and e2b.execution_instructions == "Mine."
    assert (superserve().backend.snapshot, superserve().execution_timeout) == ("snap", 30)


def test_a_subclass_saved_by_the_first_release_still_loads():
    box = pickle.loads((PROJECT / "tests/stored/subclass-0.1.pickle").read_bytes())()
    assert (box.backend, box.env, box.execution_timeout, box.network) == (
        LocalBackend(memory_mb=512),
        {"A": "1"},
        30,
        True,
    )
    assert box.setup() == "a method of its own" and box.execution_instructions.endswith("Be brief.")


def test_options_live_in_one_place(interpreters):
    box = interpreters()
    box.execution_timeout = 5
    box.env["A"] = "1"
    assert box("import os; os.environ['A']") == "1" and SandboxInterpreter().env == {}
    box = E2BInterpreter()
    with pytest.raises(ValueError, match="always uses e2b"):
        box.backend = "local"
    box.env["A"] = 1
    with pytest.raises(TypeError, match="a string"):
        box.start()
    assert box.backend == "e2b"


def test_an_option_that_could_no_longer_take_effect_cannot_be_set(interpreters):
    box = interpreters()
    box.env = {"A": "1"}
    assert box("import os; os.environ['A']") == "1"
    with pytest.raises(AttributeError, match="network cannot change"):
        box.network = True
    with pytest.raises(AttributeError):
        SandboxInterpreter.factory().network = True
    assert box.network is False


def test_help_and_the_signature_show_each_option_with_its_meaning():
    for function in (SandboxInterpreter, SuperserveInterpreter.factory):
        assert inspect.signature(function).parameters["execution_timeout"].default == 600
        text = " ".join(pydoc.render_doc(function, renderer=pydoc.plaintext).replace("|", " ").split())
        for name, field in OPTION_FIELDS.items():
            assert name in inspect.signature(function).parameters
            assert f"{name}: {field.description.splitlines()[0]}" in text
