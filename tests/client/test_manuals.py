"""A handle's methods, as `help` and IPython show them."""

import inspect
import pickle
import pydoc

import gpupool
from tests.support import models


class Tagger:
    def tag(self, text: str, /, limit: int = 3, *more, marker=object(), **rest) -> list[str]:  # noqa: B008
        """Finds the tags of a text."""

    @staticmethod
    def version(short=True):
        """Says which model this is."""

    @gpupool.batched(max_batch=4)
    def embed(self, texts):
        """Embeds texts."""

    def bare(self):
        pass


def test_help_shows_the_users_own_docstring_and_signature(pool):
    tagger = pool.load(Tagger)
    signature = "(text: str, /, limit: int = 3, *more, marker=<object>, **rest) -> list[str]"
    assert f"tag{signature}\n    Finds the tags of a text." in pydoc.render_doc(tagger.tag, renderer=pydoc.plaintext)
    assert inspect.signature(tagger.tag).parameters["limit"].default == 3
    assert (str(inspect.signature(tagger.version)), tagger.version.__doc__) == ("(short=True)", Tagger.version.__doc__)
    assert (tagger.embed.__doc__, tagger.bare.__doc__) == ("Embeds texts.", None)
    assert gpupool.options(tagger.tag, timeout=1).__doc__ == "Finds the tags of a text."
    assert b"Finds the tags" not in pickle.dumps(tagger)
    assert "output_names" in inspect.signature(pool.session(models.add(1)).run).parameters
    assert pool.load(dict).get.__doc__ == dict.get.__doc__


def test_ipython_shows_them_too(pool):
    from IPython.core.oinspect import Inspector

    found = Inspector(theme_name="nocolor").info(pool.load(Tagger).version, "version")
    assert (found["definition"], found["docstring"]) == ("version(short=True)", "Says which model this is.")
