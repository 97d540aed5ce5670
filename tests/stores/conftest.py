from functools import cache

import pytest


@pytest.fixture(scope="package", autouse=True)
def one_botocore_loader():
    """Each S3 client would read botocore's service models anew, which is most of a test's time."""
    with pytest.MonkeyPatch.context() as patch:
        try:
            from botocore import session
        except ImportError:
            pass
        else:
            patch.setattr(session, "create_loader", cache(session.create_loader))
        yield
