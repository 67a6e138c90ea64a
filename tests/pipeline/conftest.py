from tests.support.driver import drive, job_file, model_folder  # noqa: F401
